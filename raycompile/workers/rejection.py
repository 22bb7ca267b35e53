class RejectedError(Exception):
    """The compiler found fault with the kernel. The text is what stock Inductor would show."""

    def __init__(self, message: str, error_type: str) -> None:
        super().__init__(message)
        self.error_type = error_type
