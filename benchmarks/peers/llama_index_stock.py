"""`HuggingFaceLLM`, given the same prompt as the others."""

from llama_index.core.llms import ChatMessage
from llama_index.llms.huggingface import HuggingFaceLLM

from benchmarks.peers.clock import timed
from benchmarks.peers.job import Job
from benchmarks.task import Result


class Arm:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._llm = HuggingFaceLLM(
            model_name=job.model,
            tokenizer_name=job.model,
            max_new_tokens=job.max_new_tokens,
            model_kwargs={"dtype": job.options["dtype"]},
            generate_kwargs={"do_sample": False},
            is_chat_model=True,
        )

    def answer(self, question: str) -> Result:
        def chat() -> str:
            messages = [ChatMessage(each["content"]) for each in self._job.messages(question)]
            return str(self._llm.chat(messages).message.content)

        return timed(self._llm._model, chat)
