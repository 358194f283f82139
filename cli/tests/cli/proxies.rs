//! Replay of a real proxy's log refuses whom the `server` example behind that proxy refused.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
    time::{Duration, Instant},
};

use tokio::net::TcpSocket;

use crate::{
    servers::process::{Process, free_port},
    support::{Folder, clients, rule, totals},
};

/// The example belongs to the library's package, and is built into the tests' own target folder.
static SERVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = std::env::current_exe().unwrap().ancestors().nth(3).unwrap().to_owned();
    let mut build = Command::new(env!("CARGO"));
    build
        .args(["build", "--quiet", "--locked", "--example", "server", "--target-dir"])
        .arg(&target);
    build.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap());
    // Build scripts watch these, and would run again if they saw the values of a test run.
    for (variable, _) in std::env::vars() {
        if variable.starts_with("CARGO_PKG_") || variable.starts_with("CARGO_MANIFEST_") {
            build.env_remove(variable);
        }
    }
    assert!(build.status().unwrap().success(), "cannot build the example server");
    target.join("debug/examples/server")
});

/// Starts the server on the folder's rules, and returns its address too.
fn server(folder: &Folder) -> (Process, String) {
    let mut command = Command::new(&*SERVER);
    command.args(["--listen", "127.0.0.1:0", "--rules"]).arg(folder.path("rules.toml"));
    let mut process = Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::null()));
    let line = BufReader::new(process.0.stdout.as_mut().unwrap()).lines().next();
    let line = line.expect("the server says where it listens").unwrap();
    (process, line.rsplit(' ').next().unwrap().to_owned())
}

/// An nginx with its stock `main` format, and the directive of the manual.
fn nginx(folder: &Folder, port: u16, server: &str) -> Process {
    let kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let paths = kinds.map(|kind| format!("{kind}_temp_path {kind};")).concat();
    let config = format!(
        r#"daemon off; master_process off; pid pid; error_log errors; events {{}}
        http {{
            log_format main '$remote_addr - $remote_user [$time_local] "$request" $status '
                '$body_bytes_sent "$http_referer" "$http_user_agent" "$http_x_forwarded_for" "$http_cookie"';
            access_log access.log main; {paths}
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
                    proxy_pass http://{server};
                }}
            }}
        }}"#
    );
    folder.write("nginx.conf", config);
    let mut command = Command::new("nginx");
    command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
    Process::spawn(command.args(["-e", "errors", "-c", "nginx.conf", "-p"]).arg(folder.path("")))
}

/// A Caddy with a plain `log`, which goes to standard error among its other messages.
fn caddy(folder: &Folder, port: u16, server: &str) -> Process {
    let config = format!(
        "{{\n admin off\n auto_https off\n}}\n\
         http://:{port} {{\n bind 127.0.0.1\n log\n reverse_proxy {server}\n}}\n"
    );
    folder.write("Caddyfile", config);
    let mut command = Command::new("caddy");
    command.args(["run", "--config", "Caddyfile"]).current_dir(folder.path(""));
    command.envs(["HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, folder.path(""))));
    Process::spawn(command.stderr(File::create(folder.path("access.log")).unwrap()))
}

fn wait_for(what: &str, is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !is_done() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The status of a request from the address `client`.
async fn get(proxy: SocketAddr, client: &str, headers: &str) -> u16 {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(SocketAddr::new(client.parse().unwrap(), 0)).unwrap();
    let mut stream = socket.connect(proxy).await.unwrap().into_std().unwrap();
    stream.set_nonblocking(false).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    let mut reply = String::new();
    stream
        .write_all(format!("GET / HTTP/1.0\r\nHost: localhost\r\n{headers}\r\n").as_bytes())
        .unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply.split(' ').nth(1).unwrap().parse().unwrap()
}

/// Sends traffic through the proxy that `start` starts, and compares the refusals with replay's.
async fn compare(start: fn(&Folder, u16, &str) -> Process, trusted_proxies: &str) {
    let rule = rule("limit = '2/hour'");
    let folder = Folder::with_rules(&format!("trusted_proxies = {trusted_proxies}\n{rule}"));
    let (mut server, address) = server(&folder);
    let proxy = SocketAddr::from((Ipv4Addr::LOCALHOST, free_port()));
    let _proxy = start(&folder, proxy.port(), &address);
    wait_for("the proxy", || TcpStream::connect(proxy).is_ok());

    // One client forges a new address each time, one sends odd cookies, and one stays in its limit.
    let forged = (1..=6).map(|n| ("127.0.0.7", format!("X-Forwarded-For: 203.0.113.{n}\r\n")));
    let cookies = ["ts=1700000000", "time=dark", "rt=90000.5"];
    let cookies = cookies.map(|cookie| ("127.0.0.8", format!("Cookie: {cookie}\r\n")));
    let mut refused = BTreeMap::new();
    for (client, headers) in forged.chain(cookies).chain([("127.0.0.9", String::new())]) {
        match get(proxy, client, &headers).await {
            429 => *refused.entry(client).or_insert(0) += 1,
            status => assert_eq!(status, 200),
        }
    }
    assert_eq!(refused, BTreeMap::from([("127.0.0.7", 4), ("127.0.0.8", 1)]));
    // Caddy logs a 502 twice, which would take the last client over its limit.
    server.kill();
    assert_eq!(get(proxy, "127.0.0.9", "").await, 502);
    wait_for("the log", || {
        let log = folder.read("access.log");
        let is_request =
            |line: &&str| line.contains("HTTP/1.0") && !line.contains("http.log.error");
        log.ends_with('\n') && log.lines().filter(is_request).count() == 11
    });

    let report = folder.run("replay rules.toml access.log --json").json();
    assert_eq!(BTreeMap::from_iter(clients(&report["rules"][0]["worst"])), refused, "{report:#}");
    assert_eq!(totals(&report)[..2], [11, 5]);
}

#[tokio::test]
async fn replay_of_nginxs_log_refuses_whom_the_server_refused() {
    compare(nginx, "1").await;
    compare(nginx, "['127.0.0.1']").await;
}

#[tokio::test]
async fn replay_of_caddys_log_refuses_whom_the_server_refused() {
    compare(caddy, "1").await;
    compare(caddy, "['127.0.0.1']").await;
}
