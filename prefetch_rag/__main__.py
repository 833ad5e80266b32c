from prefetch_rag.cli.main import run

run()
