//! Reads a `sqlite:` URL as `sqlx` does, so that one names the same file in both.

use std::path::Path;

use percent_encoding::percent_decode_str;

use super::backend::SqliteBackend;
use crate::error::Error;

impl SqliteBackend {
    pub(crate) fn from_url(url: &str, mut must_exist: bool) -> Result<Self, Error> {
        let (_, rest) = url.split_once(':').unwrap_or_default();
        let rest = rest.strip_prefix("//").unwrap_or(rest);
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let path = percent_decode_str(path).decode_utf8();
        let path = path.map_err(|_| Error::setting("url", "SQLite needs a path in UTF-8"))?;
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            match (&*name, &*value) {
                ("mode", "rwc") => {}
                ("mode", "rw") => must_exist = true,
                _ => {
                    let problem = format!("{name:?}: SQLite takes only `mode=rwc` or `mode=rw`");
                    return Err(Error::setting("url", problem));
                }
            }
        }
        if !Path::new(&*path).exists() {
            // Version 0.2 took all of the URL for the name. Starting afresh beside that file would lose its counts.
            if Path::new(rest).exists() {
                let problem =
                    format!("it names {path:?}; rename {rest:?} and its -wal file to that");
                return Err(Error::setting("url", problem));
            }
            if must_exist {
                return Err(Error::setting("path", format!("{path:?}: there is no such file")));
            }
        }
        Self::open(&*path)
    }
}
