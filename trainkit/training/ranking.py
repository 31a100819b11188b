"""Which of two scores is better. Apart from the metrics themselves, so that a sweep can rank without torch."""

HIGHER_IS_BETTER = {"accuracy", "top5", "f1", "auroc", "r2"}


def mode(monitor: str) -> str:
    return "max" if monitor.partition("/")[2] in HIGHER_IS_BETTER else "min"


def rank(metrics: dict[str, float], monitor: str) -> tuple[float, float]:
    """Sorts scores from best to worst. Ties go to the lower loss."""
    sign = -1 if mode(monitor) == "max" else 1
    return sign * metrics[monitor], metrics[monitor.partition("/")[0] + "/loss"]
