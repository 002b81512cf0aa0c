"""`Job.events` is no longer read: `monitor.metrics` has one parser for both kinds of job."""


class EventFormat:
    pass


class TrainerEventFormat(EventFormat):
    pass


class UserEventFormat(EventFormat):
    pass
