from tests.formats.conftest import hub, llama, saved_llama

__all__ = ["hub", "llama", "saved_llama"]
