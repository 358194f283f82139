//! What an error from Redis means, and what an operator can do about it.
//!
//! Errors are told apart by their text, since before Redis 7 any error in a script has the code `ERR`.

use redis::{FromRedisValue, ServerError, Value};

use crate::store::queue::Fault;

/// A sign in an error's text, whether the command is then sure not to have run, and the usual fix.
const KNOWN: [(&str, bool, &str); 17] = [
    ("NOAUTH", true, "put the password in the URL"),
    (
        "WRONGPASS",
        true,
        "if the password is a token that expires, use RedisStoreBuilder::credentials",
    ),
    ("NOPERM", true, RIGHTS),
    ("can't run this command", false, RIGHTS),
    ("ACL failure", false, RIGHTS),
    ("OOM", true, "raise Redis's maxmemory"),
    ("READONLY", true, "give the primary's address, or use a redis+sentinel:// URL"),
    ("MOVED", true, "the server is part of a cluster, so use a redis+cluster:// URL"),
    ("cluster support disabled", true, "use a redis:// URL"),
    (
        "CLUSTERDOWN",
        true,
        "with `cluster-require-full-coverage no`, only a lost primary's slots fail",
    ),
    (
        "unknown command",
        true,
        "this store needs Redis 6.2 or later, or a server like it, with Lua scripts",
    ),
    ("Connection refused", true, "the proxy cannot reach its server"),
    ("LOADING", true, ""),
    ("BUSY", true, ""),
    ("MASTERDOWN", true, ""),
    ("MISCONF", true, ""),
    ("NOREPLICAS", true, ""),
];
const RIGHTS: &str = "give the user the rights that docs/stores.md lists";

fn text(error: &ServerError) -> String {
    // Redis quotes the arguments of a command that it does not know, and those of AUTH are the password.
    let details = error.details().and_then(|details| details.split(", with args").next());
    format!("{} {}", error.code(), details.unwrap_or_default())
}

pub(super) fn mentions(error: &ServerError, sign: &str) -> bool {
    text(error).contains(sign)
}

/// A script that fails half way keeps its earlier writes, and a proxy may fail after it has passed a call on.
pub(super) fn may_have_run(error: &ServerError) -> bool {
    !KNOWN.iter().any(|&(sign, not_run, _)| not_run && mentions(error, sign))
}

/// Whether a cluster says that the command's keys are, or may soon be, on another server.
pub(super) fn is_redirect(error: &ServerError) -> bool {
    matches!(error.code(), "MOVED" | "ASK" | "TRYAGAIN")
}

/// The error's text, with the fix where there is a usual one.
pub(super) fn explain(error: &ServerError) -> String {
    let text = text(error);
    match KNOWN.iter().find(|(sign, _, fix)| !fix.is_empty() && text.contains(sign)) {
        Some((_, _, fix)) => format!("{text}; {fix}"),
        None => text,
    }
}

/// A reply as the type that its command returns.
pub(super) fn parse<T: FromRedisValue>(reply: Value) -> Result<T, Fault> {
    match reply {
        Value::ServerError(error) => Err(Fault::Reply(explain(&error))),
        reply => T::from_redis_value(reply).map_err(|_| unexpected_reply()),
    }
}

pub(super) fn unexpected_reply() -> Fault {
    Fault::Reply("the reply is not one that Redis gives; check that the URL names a Redis".into())
}
