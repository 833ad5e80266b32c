"""A model's generation config means what it means to `generate`."""

import pytest
import torch
from pydantic import ValidationError

from tests.helpers import ask
from tests.tiny import (
    END,
    TEMPLATE,
    chat_ids,
    ids_of,
    scripted_model,
    stock_ids,
    stock_text,
    tiny_model,
    tiny_tokenizer,
)

PROMPT = "Where does the ferry go?"
TOKENIZER = tiny_tokenizer()
PLAIN = stock_ids(tiny_model(), chat_ids(TOKENIZER, PROMPT), 12)


@pytest.mark.parametrize(
    ("before", "fields"),
    [
        ({"eos_token_id": PLAIN[0]}, {"min_new_tokens": 5}),
        ({"eos_token_id": PLAIN[2]}, {"min_length": len(chat_ids(TOKENIZER, PROMPT)) + 4}),
        ({}, {"begin_suppress_tokens": [PLAIN[0]]}),
        ({}, {"sequence_bias": [[PLAIN[1:3], -50.0]]}),
        ({}, {"exponential_decay_length_penalty": (3, 4.0)}),
        ({}, {"forced_eos_token_id": 1}),
        ({}, {"bad_words_ids": [PLAIN[2:4]]}),
    ],
)
def test_a_field_changes_the_answer_as_it_changes_stocks(make_llm, before, fields):
    model = tiny_model()
    model.generation_config.update(**before)
    without = stock_text(model, TOKENIZER, PROMPT, 12)
    model.generation_config.update(**fields)
    assert ask(make_llm(model), PROMPT)[0] == stock_text(model, TOKENIZER, PROMPT, 12) != without


@pytest.mark.parametrize(
    "fields", [{"min_p": 0.5}, {"typical_p": 0.2}, {"epsilon_cutoff": 0.02}, {"eta_cutoff": 0.9}]
)
def test_a_field_narrows_sampling_as_it_narrows_stocks(make_llm, fields):
    model, prompt = tiny_model(), torch.tensor([chat_ids(TOKENIZER, PROMPT)])
    answers = []
    for each in ({}, fields):
        model.generation_config.update(do_sample=True, **each)
        torch.manual_seed(3)
        stock = model.generate(prompt, max_new_tokens=12)[0, prompt.shape[1] :]
        answers.append(ask(make_llm(model), PROMPT, do_sample=True, seed=3)[0])
        assert answers[-1] == TOKENIZER.decode(stock, skip_special_tokens=True).rstrip("\ufffd")
    assert answers[0] != answers[1]


def test_a_field_that_is_not_applied_is_named(make_llm):
    model = tiny_model()
    assert not ask(make_llm(model), PROMPT)[1].notes
    model.generation_config.num_beams = 4
    assert "num_beams" in ask(make_llm(model), PROMPT)[1].notes[0]
    model.generation_config.update(num_beams=1, do_sample=True)
    assert "do_sample" in ask(llm := make_llm(model), PROMPT)[1].notes[0]
    assert not ask(llm, PROMPT, do_sample=False)[1].notes


def test_a_vanishing_temperature_is_greedy(make_llm):
    llm = make_llm()
    assert ask(llm, PROMPT, temperature=1e-40)[0] == ask(llm, PROMPT)[0]


def test_the_token_that_ends_a_turn_ends_the_answer(make_llm):
    tokenizer = tiny_tokenizer(TEMPLATE)
    tokenizer.eos_token = "<|end|>"
    model = scripted_model([*ids_of("a"), END, *ids_of("b"), *ids_of("a")])
    assert ask(make_llm(model, tokenizer), PROMPT)[0] == "a"


@pytest.mark.parametrize("stop", [["x"] * 1001, ["x" * 1001]])
def test_stop_strings_have_limits(make_llm, stop):
    with pytest.raises(ValidationError, match="at most 1000"):
        make_llm(stop=stop)
