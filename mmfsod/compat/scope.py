"""mmengine resolves MMDetection's types only in the `mmdet` scope, and logs verbosely to a global logger."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.logging import MMLogger
from mmengine.registry import DefaultScope


def enter_mmdet_scope() -> None:
    if DefaultScope.get_current_instance() is None:
        DefaultScope.get_instance("mmfsod", scope_name="mmdet")


def get_mmengine_logger() -> MMLogger:
    """Return the logger that the OpenMMLab stack writes to, whose level is ERROR."""
    if MMLogger.check_instance_created("mmfsod"):
        return MMLogger.get_instance("mmfsod")
    return MMLogger.get_instance("mmfsod", log_level="ERROR")


class _ForwardingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger("mmfsod").log(record.levelno, "%s", record.getMessage())


@contextmanager
def forward_mmengine_log() -> Iterator[None]:
    """Within the block, the `mmfsod` logger receives what is written to the stack's logger."""
    # `print_log` writes to the logger that was created last, which may be that of another runner.
    handlers = {
        logger: logger.handlers for logger in (get_mmengine_logger(), MMLogger.get_current_instance())
    }
    for logger in handlers:
        logger.handlers = [_ForwardingHandler()]
    try:
        yield
    finally:
        for logger, original_handlers in handlers.items():
            logger.handlers = original_handlers
