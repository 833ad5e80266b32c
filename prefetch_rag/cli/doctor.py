"""`prefetch-rag doctor` prints the path that a model gets, and what keeps it from a faster one."""

from prefetch_rag.config import Settings
from prefetch_rag.engine.diagnosis import diagnose
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.util.escapes import printable


def examine(model: str, as_json: bool) -> None:
    diagnosis = diagnose(LoadedModel(Settings(model=model)))
    if as_json:
        print(diagnosis.model_dump_json())
        return
    facts = diagnosis.model_dump(exclude={"obstacles"}, exclude_none=True)
    facts["reasoning"] = "yes" if diagnosis.reasoning else "no"
    lines = [f"{name.capitalize():<12} {value}" for name, value in facts.items()]
    lines += ["", "In the way:" if diagnosis.obstacles else "Nothing is in the way."]
    for each in diagnosis.obstacles:
        lines += [f"- {each.cause}", f"  Fix: {each.fix or 'none for this model here'}"]
    print(printable("\n".join(lines)))
