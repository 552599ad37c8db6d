from tests.formats.conftest import llama, saved_llama

__all__ = ["llama", "saved_llama"]
