//! A test that needs a second process runs itself again as that process.

use std::{
    env,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use tokio::sync::mpsc;

use crate::support::process::Process;

const ARGUMENT: &str = "TOWER_QUOTA_TEST_CHILD";
const SAYS: &str = "child says: ";

/// What the parent has passed, if this process is the child.
pub fn argument() -> Option<String> {
    env::var(ARGUMENT).ok()
}

/// Sends the parent a line.
pub fn say(line: impl std::fmt::Display) {
    println!("{SAYS}{line}");
}

pub struct Child {
    pub process: Process,
    lines: mpsc::UnboundedReceiver<String>,
}

impl Child {
    /// Runs the current test in a new process, after the shell commands in `setup`. What it prints, on stderr too,
    /// becomes part of this test's output.
    pub fn spawn(setup: &str, argument: &str) -> Self {
        let test = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{setup}\nexec \"$@\" 2>&1"), "sh"]);
        command.arg(env::current_exe().unwrap()).args(["--exact", &test, "--nocapture"]);
        let mut process = Process::spawn(command.env(ARGUMENT, argument).stdout(Stdio::piped()));
        let (output, (sender, lines)) =
            (process.0.stdout.take().unwrap(), mpsc::unbounded_channel());
        std::thread::spawn(move || {
            for line in BufReader::new(output).lines().map_while(Result::ok) {
                match line.split_once(SAYS) {
                    Some((_, said)) => _ = sender.send(said.to_string()),
                    None => eprintln!("child: {line}"),
                }
            }
        });
        Self { process, lines }
    }

    /// The next line that it says, or `None` once it has ended.
    pub async fn hear(&mut self) -> Option<String> {
        let line = tokio::time::timeout(std::time::Duration::from_secs(60), self.lines.recv());
        let line = line.await.expect("the child says nothing");
        if line.is_none() {
            eprintln!("child: {}", self.process.0.wait().unwrap());
        }
        line
    }
}
