//! The `server` example, from outside.

use std::{fs, process::Command};

use tempfile::TempDir;

use crate::{
    site::rule,
    support::{
        eventually,
        server::{BINARY, Server},
    },
};

#[test]
fn a_bad_file_at_start_is_exit_code_2_with_the_reason() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("rules.toml");
    for (text, reason) in [
        (None, "rules.toml: No such file"),
        (Some(String::new()), "empty of rules"),
        (Some(rule("limit = '1/s'; brust = 2")), "rule \"api\", field `brust`"),
        (Some(rule("limit = '1/s'; key = 'nobody'")), "rule \"api\", field `key`"),
    ] {
        text.into_iter().for_each(|text| fs::write(&file, text).unwrap());
        let mut server = Command::new(&*BINARY);
        let output =
            server.args(["--listen", "127.0.0.1:0", "--rules"]).arg(&file).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(said.contains(reason), "{said}");
    }
}

#[tokio::test]
async fn it_follows_its_file_and_reports_a_bad_one() {
    let server = Server::start(&rule("limit = '1/day'"), None);
    assert_eq!([server.status("/?status=418").await, server.status("/a").await], [418, 429]);

    fs::write(&server.rules, "[[rule").unwrap();
    eventually("the log line", async || server.log().contains("were rejected")).await;
    assert_eq!(server.metric(&["reload_rejected"]).await, 1.0);
    assert_eq!(server.metric(&["reloads_total", "rejected"]).await, 1.0);
    assert_eq!(server.status("/").await, 429);

    fs::write(&server.rules, rule("limit = '2/day'")).unwrap();
    eventually("the reload", async || server.metric(&["reload_rejected"]).await == 0.0).await;
    assert_eq!([server.status("/").await, server.status("/").await], [200, 429]);
}
