"""Which errors of a database may pass: a lost connection, a conflict, a lock, a restart, a full server."""

from __future__ import annotations

from .replies import attribute, says

_SQLSTATES = {
    "08000",  # connection_exception
    "08001",  # sqlclient_unable_to_establish_sqlconnection
    "08003",  # connection_does_not_exist
    "08006",  # connection_failure
    "25P03",  # idle_in_transaction_session_timeout
    "40001",  # serialization_failure
    "40P01",  # deadlock_detected
    "53300",  # too_many_connections
    "55P03",  # lock_not_available
    "57P01",  # admin_shutdown
    "57P02",  # crash_shutdown
    "57P03",  # cannot_connect_now
    "57P05",  # idle_session_timeout
}
# PgBouncer calls all its errors protocol violations.
_PGBOUNCER = "no more connections allowed|server conn crashed|query_wait_timeout|server_login_retry"
# libpq gives no SQLSTATE while it connects, or once the connection is gone. Its text may cover several addresses.
_LIBPQ_PERMANENT = "authentication failed|no password supplied|does not exist|pg_hba|certificate|does not support SSL"
_LIBPQ_TRANSIENT = (
    "Is the server running|Connection (refused|reset|timed out)|timeout expired|Temporary failure in name"
    "|server closed the connection|connection (is|already) (closed|lost)|closed unexpectedly|no connection to the"
    "|SSL SYSCALL|unexpected eof|could not (send|receive) data|terminating connection|the database system is"
    f"|too many (clients|connections)|remaining connection slots|{_PGBOUNCER}"
)
_MYSQL_CODES = {
    *(1040, 1203, 1637),  # too many connections, or transactions
    1053,  # shutting down
    *(1158, 1159, 1160, 1161),  # the server could not read or write
    *(1205, 3572),  # lock wait time-out, NOWAIT
    *(1213, 1614, 3101),  # deadlock, XA deadlock, conflict in a replication group
    *(2002, 2003),  # cannot connect
    *(2006, 2013, 2055, 4031),  # connection lost, or closed for being idle
}
_MONGODB_CODES = {
    *(6, 7, 89, 9001),  # the network between its own nodes
    *(24, 112, 262),  # lock time-out, write conflict, an internal time limit
    *(91, 11600),  # shutting down
    *(134, 189, 10058, 10107, 11602, 13435, 13436),  # an election
}
_MONGODB_LABELS = ("TransientTransactionError", "RetryableWriteError", "RetryableError")


def postgres(error: Exception) -> bool:
    state = attribute(error, "sqlstate") or attribute(error, "pgcode")
    if state:
        return state in _SQLSTATES or (state == "08P01" and says(error, _PGBOUNCER))
    return says(error, _LIBPQ_TRANSIENT) and not says(error, _LIBPQ_PERMANENT)


def asyncpg_interface(error: Exception) -> bool | BaseException:
    # A pool takes back a lost connection at once, and leaving the transaction's block then hides the loss.
    if says(error, "released back to the pool"):
        return error.__context__ or False
    return says(error, "connection is closed")


def sqlalchemy(error: Exception) -> bool | BaseException:
    return bool(attribute(error, "connection_invalidated")) or attribute(error, "orig") or False


def sqlite(error: Exception) -> bool:
    # Any other locked table is locked by the caller's own connection.
    return attribute(error, "sqlite_errorname") == "SQLITE_LOCKED_SHAREDCACHE" or says(error, ": database is locked")


def mysql(error: Exception) -> bool:
    code = error.args[0] if error.args else None
    return isinstance(code, int) and code in _MYSQL_CODES


def mongodb(error: Exception) -> bool:
    has_label = attribute(error, "has_error_label")
    return any(map(has_label, _MONGODB_LABELS)) or attribute(error, "code") in _MONGODB_CODES


def redis_reply(error: Exception) -> bool:
    return says(error, r"BUSY \w+ is busy|NOREPLICAS ")
