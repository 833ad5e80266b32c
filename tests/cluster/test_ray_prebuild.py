"""`prebuild` on Ray Data, on a private cluster."""

import json
import subprocess
import sys

import pytest

from prefetch_rag import PrefetchRagError
from tests.helpers import ask, entries, rag_prompt, until
from tests.servers import outside_world, running, workers_of
from tests.tiny import A

BUILD = """
import json, sys
from prefetch_rag.cli.own_ray import running_ray

with running_ray():
    import ray.data
    from langchain_prefetch_rag import PredictivePrefetchLLM
    from prefetch_rag.cluster import building

    building.BATCH_CHUNKS = 16
    llm = PredictivePrefetchLLM(model=sys.argv[1], store=sys.argv[2], dtype="float32")
    dataset = ray.data.from_items(json.load(open(sys.argv[3])), override_num_blocks=2)
    print("Report:", llm.prebuild(dataset, workers=2).model_dump_json())
"""


@pytest.mark.slow
def test_a_build_on_ray_data_survives_the_loss_of_a_worker(make_llm, tiny_folder, store, tmp_path):
    llm = make_llm(model=str(tiny_folder), tokenizer=str(tiny_folder))
    llm.prebuild([])
    texts = [f"Note {number}. {A}" for number in range(200)]
    rows = [{"id": id, "text": text} for id, text in enumerate([*texts, "short"])]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    command = [sys.executable, "-c", BUILD, tiny_folder, store, tmp_path / "rows.json"]
    with (
        outside_world() as (env, requests),
        running(command, env=env, stdout=subprocess.PIPE) as build,
    ):
        until(lambda: entries(store) or build.poll() is not None, 300)
        for worker in workers_of(build, "_Builder"):  # all, so that one surely holds a batch
            worker.kill()
        assert len(entries(store)) < len(texts)
        report = json.loads(
            build.communicate(timeout=300)[0].partition(b"Report:")[2].splitlines()[0]
        )
    assert report["built"] + report["already_stored"] == len(entries(store)) == len(texts)
    assert (list(report["skipped"]), requests) == (["200"], [])
    assert [(it.id, it.hit) for it in ask(llm, rag_prompt(texts[7]))[1].chunks] == [("7", True)]


def test_a_library_call_starts_no_cluster_of_its_own(make_llm):
    with pytest.raises(PrefetchRagError, match=r"ray\.init"):
        make_llm().prebuild([A], workers=2)
