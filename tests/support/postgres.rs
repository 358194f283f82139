//! Real PostgreSQL and PgBouncer processes on free loopback ports.

use std::{
    fs,
    os::unix::{fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    time::{Duration, Instant},
};

use tempfile::TempDir;

use super::process::{Process, free_port};

/// The password of the superuser `quota`.
pub const PASSWORD: &str = "hunter2-secret";

/// Debian keeps the server's programs off the PATH, in a folder for each version.
fn program(name: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let found = versions.map(|version| version.path().join("bin").join(name));
    found.filter(|path| path.exists()).max().unwrap_or(name.into())
}

fn id(arguments: &[&str]) -> u32 {
    let output = Command::new("id").args(arguments).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}

/// A command that runs in `folder`. Neither server runs as root, so root hands over to `nobody`.
fn unprivileged(program: impl AsRef<Path>, folder: &TempDir) -> Command {
    let mut command = Command::new(program.as_ref());
    if id(&["-u"]) == 0 {
        let (user, group) = (id(&["-u", "nobody"]), id(&["-g", "nobody"]));
        chown(folder, Some(user), Some(group)).unwrap();
        command.uid(user).gid(group);
    }
    command.current_dir(folder).stdout(Stdio::null());
    command
}

fn psql(url: &str, sql: &str) -> Output {
    let flags = ["--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--command", sql, url];
    Command::new(program("psql")).args(flags).output().unwrap()
}

fn url(port: u16) -> String {
    format!("postgres://quota:{PASSWORD}@127.0.0.1:{port}/postgres")
}

fn log_file(folder: &TempDir) -> fs::File {
    fs::File::options().create(true).append(true).open(folder.path().join("log")).unwrap()
}

fn log(folder: &TempDir) -> String {
    fs::read_to_string(folder.path().join("log")).unwrap()
}

/// Starts a server and waits until it answers. After a kill, PostgreSQL exits at once while any of its old
/// processes remains, so it is started again if it does.
fn serve(command: &mut Command, port: u16, folder: &TempDir) -> Process {
    let mut process = Process::spawn(command.stderr(log_file(folder)));
    let deadline = Instant::now() + Duration::from_secs(120);
    while !psql(&url(port), "SELECT 1").status.success() {
        assert!(Instant::now() < deadline, "the server does not start:\n{}", log(folder));
        std::thread::sleep(Duration::from_millis(30));
        if process.0.try_wait().unwrap().is_some() {
            process = Process::spawn(command);
        }
    }
    process
}

pub struct Postgres {
    pub port: u16,
    process: Option<Process>,
    settings: Vec<String>,
    folder: TempDir,
}

impl Postgres {
    /// A server that does not wait for the disk. It still keeps every commit when it is killed.
    pub fn start() -> Self {
        Self::with_settings(&["fsync=off", "shared_buffers=16MB"])
    }

    /// A server with PostgreSQL's defaults, apart from these settings of the form `name=value`.
    pub fn with_settings(settings: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("password"), PASSWORD).unwrap();
        let mut initdb = unprivileged(program("initdb"), &folder);
        initdb.args(["--pgdata=data", "--username=quota", "--pwfile=password", "--auth=md5"]);
        initdb.args(["--no-sync", "--no-locale", "--encoding=UTF8"]);
        assert!(Process::spawn(&mut initdb).0.wait().unwrap().success(), "initdb failed");
        let settings = settings.iter().map(|&setting| setting.into()).collect();
        let mut server = Self { port: free_port(), process: None, settings, folder };
        server.restart();
        server
    }

    /// A server that takes only TLS. Its certificate is for 127.0.0.1, and signs itself.
    pub fn with_tls() -> Self {
        let mut server = Self::start();
        let mut openssl = unprivileged("openssl", &server.folder);
        openssl.args(
            "req -x509 -newkey rsa:2048 -nodes -subj /CN=quota -keyout data/server.key -out data/server.crt \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
                .split(' '),
        );
        assert!(openssl.output().unwrap().status.success(), "openssl failed");
        let only_tls = "hostssl all all 127.0.0.1/32 md5\n";
        fs::write(server.folder.path().join("data/pg_hba.conf"), only_tls).unwrap();
        server.settings.push("ssl=on".into());
        server.restart();
        server
    }

    /// The certificate of a server `with_tls`.
    pub fn certificate(&self) -> PathBuf {
        self.folder.path().join("data/server.crt")
    }

    /// Starts it again as a hot standby, which only reads until it is promoted.
    pub fn restart_as_standby(&mut self) {
        fs::write(self.folder.path().join("data/standby.signal"), "").unwrap();
        self.restart();
    }

    /// Kills it if it runs, and starts it again with its data, on the same port.
    pub fn restart(&mut self) {
        self.kill();
        let mut command = unprivileged(program("postgres"), &self.folder);
        command.args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &self.port.to_string()]);
        for setting in &self.settings {
            command.args(["-c", setting]);
        }
        self.process = Some(serve(&mut command, self.port, &self.folder));
    }

    /// The same, but the store's table is gone before any client can reach it.
    pub fn restart_empty(&mut self) {
        let port = std::mem::replace(&mut self.port, free_port());
        self.restart();
        self.run("DROP TABLE IF EXISTS tower_quota");
        self.port = port;
        self.restart();
    }

    /// Stops the server and each of its processes where they stand.
    pub fn freeze(&self) {
        self.process.iter().for_each(Process::freeze);
        self.signal_children("STOP");
    }

    pub fn thaw(&self) {
        self.signal_children("CONT");
        self.process.iter().for_each(Process::thaw);
    }

    /// Kills the server and each of its processes, as a crash would.
    pub fn kill(&mut self) {
        self.process.iter().for_each(Process::freeze);
        self.signal_children("KILL");
        self.process = None;
    }

    /// Each child is in a process group of its own, so they are found by their parent, which is stopped.
    fn signal_children(&self, signal: &str) {
        let Some(server) = &self.process else { return };
        let table = Command::new("ps").args(["-A", "-o", "pid=", "-o", "ppid="]).output().unwrap();
        let (table, parent) = (String::from_utf8(table.stdout).unwrap(), server.0.id().to_string());
        let children = table.lines().filter_map(|line| {
            let (child, its_parent) = line.trim().split_once(' ')?;
            (its_parent.trim() == parent).then_some(child)
        });
        let kill = format!("kill -{signal} {}", children.collect::<Vec<_>>().join(" "));
        Command::new("sh").args(["-c", &kill]).stderr(Stdio::null()).status().unwrap();
    }

    pub fn url(&self) -> String {
        url(self.port)
    }

    /// Runs SQL as the superuser, and returns the rows as lines, with `|` between the columns.
    #[track_caller]
    pub fn run(&self, sql: &str) -> String {
        let output = psql(&self.url(), sql);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    /// What the server has logged.
    pub fn log(&self) -> String {
        log(&self.folder)
    }
}

impl Drop for Postgres {
    /// An immediate shutdown, unlike a kill, frees the server's shared memory.
    fn drop(&mut self) {
        self.thaw();
        if let Some(server) = &mut self.process {
            let quit = format!("kill -QUIT {}", server.0.id());
            if Command::new("sh").args(["-c", &quit]).status().is_ok_and(|it| it.success()) {
                _ = server.0.wait();
            }
        }
    }
}

/// PgBouncer in transaction mode. It takes its two server connections in turn, so a client's next
/// transaction is rarely on the same one.
pub struct PgBouncer {
    port: u16,
    _process: Process,
    _folder: TempDir,
}

impl PgBouncer {
    pub fn start(server: &Postgres) -> Self {
        let (port, folder) = (free_port(), TempDir::new().unwrap());
        let config = format!(
            "[databases]\npostgres = host=127.0.0.1 port={}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = md5\nauth_file = users\npool_mode = transaction\n\
             default_pool_size = 2\nmin_pool_size = 2\nserver_round_robin = 1\n",
            server.port
        );
        fs::write(folder.path().join("pgbouncer.ini"), config).unwrap();
        fs::write(folder.path().join("users"), format!("\"quota\" \"{PASSWORD}\"\n")).unwrap();
        let debian = Path::new("/usr/sbin/pgbouncer");
        let program = if debian.exists() { debian } else { Path::new("pgbouncer") };
        let process = serve(unprivileged(program, &folder).arg("pgbouncer.ini"), port, &folder);
        Self { port, _process: process, _folder: folder }
    }

    pub fn url(&self) -> String {
        url(self.port)
    }
}
