"""The factory sets up the entropy threshold, the predictor and the query writer.

The engine imports this module only when an answer is about to fetch, or when a setting asks for
that. Every part of the mid-answer method is imported through it.
"""

import threading
from pathlib import Path
from typing import TypeVar

from prefetch_rag.config import DEFAULT_NEED_RATE, PrefetchConfig
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.decoder import Decoder
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.prefetch import parts
from prefetch_rag.prefetch.adaptation import Adaptation
from prefetch_rag.prefetch.fetch import Searcher
from prefetch_rag.prefetch.forecast import Forecast, Rule
from prefetch_rag.prefetch.gap import Gap
from prefetch_rag.prefetch.generator import QueryGenerator
from prefetch_rag.prefetch.lexical import LexicalFeatures
from prefetch_rag.prefetch.needs import NEED_GAP_TOKENS, TYPICAL_CURVE
from prefetch_rag.prefetch.opening import Opening
from prefetch_rag.prefetch.parts import GENERATOR, PREDICTOR, Parts, Predictor
from prefetch_rag.prefetch.policy import Policy, Rules, by_threshold
from prefetch_rag.prefetch.prefetcher import EagerStart, Forecaster, Prefetcher, QueryWriter
from prefetch_rag.prefetch.query import plain_queries
from prefetch_rag.prefetch.signals import read_signals
from prefetch_rag.prefetch.signs import SignReader, Signs
from prefetch_rag.reporting.report import Report

T = TypeVar("T")


class PrefetcherFactory:
    def __init__(self, config: PrefetchConfig, model: LoadedModel) -> None:
        self.config = config
        self.parts = _parts_for(config, model.signature)
        curve = self.parts.label.curve if self.parts else TYPICAL_CURVE
        at_rate = curve.threshold(_given(config.need_rate, DEFAULT_NEED_RATE))
        self.threshold = _given(config.entropy_threshold, at_rate)
        self.adaptation: Adaptation | None = None
        self._model = model
        self._write_queries: QueryWriter | None = None
        self._preparing = threading.Lock()
        if config.generate_queries and config.mode != "off" and not self.parts:
            raise PrefetchRagError(
                "generate_queries needs trained parts: make them with `prefetch-rag train`"
            )
        is_best = config.predictor == "auto" and self.parts and self.parts.label.beats_the_rule
        self._trained = self.parts if is_best or isinstance(config.predictor, Path) else None
        if config.adaptation:
            subject = f"{model.signature} {'trained' if self._trained else 'rule'}"
            self.adaptation = Adaptation(config.adaptation, subject)

    @property
    def is_prepared(self) -> bool:
        return self._write_queries is not None

    def prepare(self) -> None:
        """Do the slow part of the set-up. This must not run on the model's thread."""
        config = self.config
        with self._preparing:
            if config.mode == "off" or self.is_prepared:
                return
            if self.parts and _given(config.generate_queries, self.parts.label.generates_queries):
                self._write_queries = QueryGenerator.load(self.parts.folder / GENERATOR).queries
            else:
                self._write_queries = plain_queries

    def prefetcher(
        self,
        searcher: Searcher,
        question: str,
        texts: list[str],
        gap: Gap | None,
        is_tuned: bool,
        max_new_tokens: int,
        sent: list[str],
        report: Report,
    ) -> Prefetcher:
        """Return the prefetcher of one answer.

        `texts` are the prompt's chunks, and `sent` the queries with which it has looked ahead.
        """
        assert self._write_queries
        config, eager, forecaster, episode = self.config, None, None, None
        is_grounded = bool(texts)
        trained = self._trained if is_tuned else None
        report.entropy_threshold = self.threshold
        if config.mode != "sync":
            report.predictor = "trained" if trained else "rule"
            forecaster = self._forecaster(trained, question, self.threshold)
            if trained is not self._trained:
                report.note("the untrained rule predicted: the plain path gives no inner signals")
            elif self.adaptation:
                episode = self.adaptation.begin(report)
        # Before the first token the query is the question, which has just been retrieved for.
        first_index = int(is_grounded)
        if config.eager_start and not is_grounded:
            eager = EagerStart(min(config.eager_tokens, max_new_tokens - 1), self._model.end_tokens)
            first_index = eager.join_at + NEED_GAP_TOKENS
        opening = None
        if forecaster and is_grounded and not (gap or sent):
            opening = Opening(question, texts, config.max_retrievals)
            sent = opening.queries
        rules = self._rules(trained, self.threshold, max(0, config.max_retrievals - len(sent)))
        return Prefetcher(
            Policy(rules, first_index, episode.judge if episode else by_threshold),
            forecaster,
            self._write_queries,
            searcher,
            question,
            SignReader(question, texts, sent),
            config.timeout_s,
            report,
            eager,
            episode,
            gap,
            opening,
        )

    def _forecaster(self, trained: Parts | None, question: str, threshold: float) -> Forecaster:
        config = self.config
        rule = Rule(threshold, (config.entropy_threshold, config.need_rate) != (None, None))
        if not trained:
            return lambda decoder, _, signs: rule.forecast(decoder.entropy, signs)
        predictor = Predictor(trained, threshold)
        lexical = LexicalFeatures(self._model.encoder, question)

        def forecast(decoder: Decoder, index: int, signs: Signs) -> Forecast | None:
            if not index:
                return None
            seen = signs.as_features()[: trained.sign_count]
            own = predictor.forecast(read_signals(decoder, index, lexical, seen))
            by_rule = rule.forecast(decoder.entropy, signs)
            # Parts of format 1 foresee doubt, but have not learnt where a fetch helps.
            if not seen and (signs.name or by_rule.sufficiency):
                return by_rule
            return Forecast(1.0, own.sufficiency) if signs.name else own

        return forecast

    def _rules(self, trained: Parts | None, threshold: float, budget: int) -> Rules:
        config = self.config
        if not trained:
            fire = _given(config.fire_threshold, Rule.FIRE_THRESHOLD)
            return Rules(
                threshold, budget, fire, _given(config.reuse_threshold, Rule.REUSE_THRESHOLD)
            )
        return Rules(
            threshold,
            budget,
            _given(config.fire_threshold, trained.label.fire_threshold),
            _given(config.reuse_threshold, trained.label.reuse_threshold),
            _given(config.wait_for_context, trained.label.waits),
        )


def _given(setting: T | None, default: T) -> T:
    return default if setting is None else setting


def _parts_for(config: PrefetchConfig, signature: str) -> Parts | None:
    """Return the model's trained parts, if it has any.

    With the rule, shipped parts still give the threshold and the queries.
    """
    if not isinstance(predictor := config.predictor, Path):
        files = sorted(parts.SHIPPED.glob(f"*/{PREDICTOR}")) if config.mode != "off" else []
        shipped = (Parts.load(each.parent) for each in files)
        return next((each for each in shipped if each.label.signature == signature), None)
    found = Parts.load(predictor.expanduser())
    if found.label.signature != signature:
        raise PrefetchRagError(
            f"the parts in {predictor} were trained for another model, {found.label.model}, whose "
            f"weights differ from this one's: make new ones with `prefetch-rag train`"
        )
    return found
