//! Several logs, and lines out of order.

use crate::support::{Folder, assert_has, binary, gets, rule, totals};

const ONE_A_SECOND: &str = "limit = '1/s'; algorithm = 'fixed-window'";

#[test]
fn logs_of_several_servers_and_days_are_merged_by_time() {
    let folder = Folder::with_rules(&rule(ONE_A_SECOND));
    // Three servers take turns, and each has rotated its log once. Only second 700 comes twice.
    let mut names = Vec::new();
    for (server, half) in [(0, 1), (1, 1), (2, 0), (2, 1), (1, 0), (0, 0)] {
        let seconds = (half * 6_000..(half + 1) * 6_000)
            .filter(|it| it % 3 == server || (*it, server) == (700, 0));
        names.push(format!("{server}-{half}.log"));
        folder.write(names.last().unwrap(), gets("192.0.2.7", seconds));
    }
    let report =
        folder.run(&format!("replay rules.toml {} --reorder 10 --json", names.join(" "))).json();
    assert_eq!(totals(&report), [12_001, 1, 0]);
    assert_eq!(report["rules"][0]["worst"][0]["first_refused"], "2026-03-02T12:11:40Z");
}

#[test]
fn thousands_of_files_are_not_open_at_once() {
    let folder = Folder::with_rules(&rule(ONE_A_SECOND));
    for file in 0..1_500 {
        folder.write(&format!("{file}.log"), gets("192.0.2.7", [file * 2, file * 2 + 1]));
    }
    let script = format!("ulimit -n 64; '{}' replay rules.toml *.log --json", binary());
    let output = std::process::Command::new("sh")
        .args(["-c", &script])
        .current_dir(folder.path(""))
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert_eq!(totals(&serde_json::from_slice(&output.stdout).unwrap()), [3_000, 0, 0]);
}

#[test]
fn lines_out_of_order_are_put_in_their_place() {
    let mut seconds: Vec<i64> = (0..3_000).collect();
    let mut random = fastrand::Rng::with_seed(1);
    seconds.chunks_mut(40).for_each(|near| random.shuffle(near));
    let folder = Folder::with_rules(&rule(ONE_A_SECOND));
    assert_eq!(totals(&folder.replay(gets("192.0.2.7", seconds), "--reorder 40")), [3_000, 0, 0]);
}

#[test]
fn one_date_far_ahead_disturbs_no_other_line() {
    let folder = Folder::with_rules(&rule(ONE_A_SECOND));
    let even = (0..3_000).step_by(2).map(|second| if second == 126 { 900_000_000 } else { second });
    folder.write("odd.log", gets("192.0.2.7", (1..3_000).step_by(2)));
    let report = folder.replay(gets("192.0.2.7", even), "odd.log --reorder 10 --html page.html");
    assert_eq!(totals(&report), [3_000, 0, 0]);
}

#[test]
fn a_few_late_lines_are_noted_and_many_are_an_error() {
    let folder = Folder::with_rules(&rule(ONE_A_SECOND));
    let report = folder.replay(gets("192.0.2.7", (1..2_000).chain([0])), "--reorder 100");
    assert_has(&report["notes"].to_string(), &["replayed late: 1 line"]);

    folder.write("joined.log", gets("192.0.2.7", (1_000..2_000).chain(0..1_000)));
    folder
        .run("replay rules.toml joined.log --reorder 100")
        .fails_with(&["out of order", "--reorder"]);
    assert_eq!(totals(&folder.run("replay rules.toml joined.log --json").json()), [2_000, 0, 0]);
}

// Only Linux enforces a limit on address space.
#[cfg(target_os = "linux")]
#[test]
fn long_lines_are_held_back_in_bounded_memory() {
    let folder = Folder::with_rules(&rule("limit = '1/min'"));
    let long = format!("GET /{}", "a".repeat(60_000));
    folder.write("line", crate::support::combined("192.0.2.7", 0, &long, 200));
    // 480 MB of lines go through 400 MB. glibc would reserve address space for each thread's heap.
    let script = format!(
        "ulimit -v 400000; yes \"$(cat line)\" 2>&- | head -n 8000 | \
         MALLOC_ARENA_MAX=1 '{}' replay rules.toml - --json --html page.html",
        binary()
    );
    let mut shell = std::process::Command::new("sh");
    let output = shell.args(["-c", &script]).current_dir(folder.path("")).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert_eq!(totals(&serde_json::from_slice(&output.stdout).unwrap()), [8_000, 7_999, 0]);
}
