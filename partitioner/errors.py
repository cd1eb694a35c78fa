"""The exceptions and the warning that callers can catch."""


class PartitionerError(Exception):
    """Work cannot continue; the message names the thing, the cause and the remedy."""


class ModelError(PartitionerError):
    """The model cannot be read, or is not valid."""


class OptionError(PartitionerError):
    """An option or a shape range is malformed, or does not fit the model."""


class FeedError(PartitionerError):
    """Input data cannot be read, or does not fit the model."""


class BundleError(PartitionerError):
    """A bundle cannot be read, written or used here."""


class DeviceError(PartitionerError):
    """The GPU, its driver or TensorRT is missing or has failed."""


class PartitionerWarning(UserWarning):
    """Work continues, but not in the way that the caller may expect."""


class InternalError(Exception):
    """A check of the partitioner's own work failed. This is a bug, not bad input."""
