//! A rules file past its limits is refused, with little stack and memory, from every source.

use std::{env, fs, process::Command, thread};

use tower_quota::{RateLimitLayer, RedisStore, Rules};

use crate::{
    setup::*,
    support::{eventually, logs::Logs, redis::Redis},
};

const MB: usize = 1 << 20;

/// `start`, then pieces up to nearly `size` bytes, then `end`.
fn filled(start: &str, piece: impl Fn(usize) -> String, size: usize, end: &str) -> String {
    let mut text = start.to_owned();
    for n in 0.. {
        if text.len() > size - 4_096 {
            break;
        }
        text += &piece(n);
    }
    text + end
}

fn nested() -> String {
    format!("x = {}1{}", format!("{{ {}a = ", "a.".repeat(49)).repeat(50), "}".repeat(50))
}

fn many_tables() -> String {
    format!("x = [{}]", "{a = 1}, ".repeat(16 * MB / 9 - 1))
}

/// Runs the test `name` again in a process that has 1 GB of address space, and there calls `test`.
fn within_a_gigabyte(name: &str, test: impl FnOnce() + Send) {
    if env::var_os("WITHIN_A_GIGABYTE").is_some() {
        let small_stack = thread::Builder::new().stack_size(512 << 10);
        return thread::scope(|scope| {
            small_stack.spawn_scoped(scope, test).unwrap().join().unwrap()
        });
    }
    let mut again = Command::new("sh");
    again.args(["-c", "ulimit -v 1048576 && exec \"$0\" --exact \"$1\" --nocapture"]);
    again.arg(env::current_exe().unwrap()).arg(format!("bounds::{name}"));
    // A server that outlived a crash would keep a pipe open, so the output goes to a file.
    let (log, path) = tempfile::NamedTempFile::new().unwrap().into_parts();
    again.stdout(log.try_clone().unwrap()).stderr(log);
    // Glibc would reserve 64 MB of address space for each thread.
    let status = again.env("WITHIN_A_GIGABYTE", "1").env("MALLOC_ARENA_MAX", "1").status().unwrap();
    let text = fs::read_to_string(path).unwrap();
    assert!(status.success() && text.contains("1 passed"), "{text}");
}

#[test]
fn a_text_past_a_limit_is_refused_by_its_name() {
    within_a_gigabyte("a_text_past_a_limit_is_refused_by_its_name", || {
        let refused = |text: String, limit: &str| {
            let error = text.parse::<Rules>().unwrap_err().to_string();
            assert!(error.contains(limit), "{limit}: {error:.200}");
        };
        let deep = "/a".repeat(60);
        refused(nested(), "16 levels of nesting, at line 1");
        refused(format!("x = {}", "{ a.b\n=\n".repeat(9)), "16 levels");
        refused(format!("[{}a]", "a.".repeat(16)), "16 levels");
        refused(filled("", |n| format!("k{n}{} = 1\n", ".a".repeat(70)), 4 * MB, ""), "16 levels");
        refused(
            filled("", |n| format!("k{n}{} = 1\n", ".a".repeat(15)), 4 * MB, ""),
            "200000 tables",
        );
        refused(many_tables(), "200000 tables");
        refused("\n".repeat(16 * MB), "4000000 words");
        refused(
            filled(&rule("path = ["), |n| format!("'/{n}{deep}',"), 16 * MB, "]"),
            "limit is 250000",
        );
    });
}

#[test]
fn the_largest_texts_within_the_limits_fit_in_a_gigabyte() {
    within_a_gigabyte("the_largest_texts_within_the_limits_fit_in_a_gigabyte", || {
        let (tables, numbers) = ("{a=1},".repeat(199_000), "1,".repeat(1_400_000));
        let unknown = format!("x = [{tables}{numbers}]").parse::<Rules>().unwrap_err();
        assert!(unknown.to_string().contains("no such field"), "{unknown}");
        let paths: String = (0..15_000).map(|n| format!("'/{n}/./{}',", "a/".repeat(13))).collect();
        let layer = layer(&rule(&format!("when = {{ prefix = [{paths}] }}")));
        assert_eq!(block_on(applying(&layer, get(&format!("/7/{}", "a/".repeat(14))))), ["api"]);
    });
}

#[test]
fn every_source_refuses_and_keeps_the_old_rules() {
    within_a_gigabyte("every_source_refuses_and_keeps_the_old_rules", || {
        let (redis, folder) = (Redis::start(), tempfile::tempdir().unwrap());
        let file = folder.path().join("rules.toml");
        for (text, limit) in [(nested(), "16 levels"), (many_tables(), "200000 tables")] {
            fs::write(&file, &text).unwrap();
            assert!(Rules::from_file(&file).unwrap_err().to_string().contains(limit));
            let mut connection =
                redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
            redis::cmd("SET").arg("rules").arg(&text).exec(&mut connection).unwrap();
            block_on(async {
                let logs = Logs::capture();
                let store = RedisStore::builder(redis.url()).deadline(secs(20)).open().unwrap();
                let layer: RateLimitLayer = layer(&rule(""));
                layer.handle().watch_file(&file).unwrap();
                layer.handle().watch_redis(&store, "rules").unwrap();
                layer.handle().watch_stream(tokio_stream::once(text)).unwrap();
                eventually("three rejections", async || logs.count(limit) == 3).await;
                assert_eq!(applying(&layer, get("/")).await, ["api"]);
            });
        }
    });
}

#[test]
fn brackets_and_dots_in_strings_and_comments_are_no_nesting() {
    let noise = "[{a.".repeat(100);
    assert_eq!(
        rules(&format!("# {noise}\n{}", rule(&format!("response = {{ body = '{noise}' }}"))))
            .iter()
            .len(),
        1
    );
}
