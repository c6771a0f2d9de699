from tests.admission_harness import create_harness

__all__ = ["create_harness"]
