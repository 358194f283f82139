//! What the manual says of nginx, against a real one.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    process::Command,
};

use axum::{Extension, Router};
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use http::Request;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
};
use tower_quota::Verdict;

use crate::{
    setup::*,
    support::{
        eventually,
        http::{fetch, serve},
        process::{Process, free_port},
    },
};

struct Nginx {
    address: SocketAddr,
    _process: Process,
    _folder: TempDir,
}

/// An nginx with these directives in its `http` block and in its one `location`.
async fn nginx(http: &str, location: &str) -> Nginx {
    let (folder, port) = (TempDir::new().unwrap(), free_port());
    let kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let paths = kinds.map(|kind| format!("{kind}_temp_path {kind};")).concat();
    let config = format!(
        "daemon off; master_process off; pid pid; error_log log; events {{}}
         http {{ access_log off; {paths} {http}
                 server {{ listen 127.0.0.1:{port}; location / {{ {location} }} }} }}"
    );
    fs::write(folder.path().join("nginx.conf"), config).unwrap();
    let mut command = Command::new("nginx");
    command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
    let process =
        Process::spawn(command.args(["-e", "log", "-c", "nginx.conf", "-p"]).arg(folder.path()));
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    eventually("nginx", async || TcpStream::connect(address).await.is_ok()).await;
    Nginx { address, _process: process, _folder: folder }
}

// Only Linux has all of 127.0.0.0/8 on its loopback interface.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_recipe_gives_the_client_whatever_it_sends() {
    let directive = "proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;";
    let setting = "trusted_proxies = [\"127.0.0.1\"]";
    let manual = include_str!("../../docs/proxies.md");
    assert!(manual.contains(directive) && manual.contains(&format!("| nginx | `{setting}` |")));

    let key =
        async |Extension(verdict): Extension<Verdict>| verdict.decisions()[0].key().to_string();
    let app =
        serve(Router::new().fallback(key).layer(layer(&format!("{setting}\n{}", rule(""))))).await;
    let nginx = nginx("", &format!("{directive} proxy_pass http://{app};")).await;
    for forged in
        ["", "X-Forwarded-For: 192.0.2.66\r\n", "X-Forwarded-For: 192.0.2.66, 127.0.0.1\r\n"]
    {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.7:0".parse().unwrap()).unwrap();
        let (mut stream, mut reply) = (socket.connect(nginx.address).await.unwrap(), String::new());
        stream.write_all(format!("GET / HTTP/1.0\r\n{forged}\r\n").as_bytes()).await.unwrap();
        stream.read_to_string(&mut reply).await.unwrap();
        assert!(reply.ends_with("\r\n\r\n127.0.0.7"), "{reply}");
    }
}

#[tokio::test]
async fn each_form_of_limit_req_has_a_rule_that_treats_a_burst_alike() {
    const SENT: usize = 20;
    // The options and the fields, with how many requests pass at once and how many wait.
    for (options, fields, at_once, waiting) in [
        ("", "burst = 1", 1, 0),
        (" burst=5 nodelay", "burst = 6", 6, 0),
        (" burst=5", "burst = 1; max_wait = \"5m\"", 1, 5),
        (" burst=12 delay=8", "burst = 9; max_wait = \"4m\"", 9, 4),
    ] {
        let row =
            format!("| `limit_req zone=one{options};` | `{}` |", fields.replace("; ", "`, `"));
        assert!(include_str!("../../docs/migrating.md").contains(&row), "{row}");
        let expected = [vec![200; at_once], vec![429; SENT - at_once - waiting]].concat();

        let zone =
            "limit_req_zone $binary_remote_addr zone=one:1m rate=1r/m; limit_req_status 429;";
        let nginx = nginx(zone, &format!("limit_req zone=one{options}; empty_gif;")).await;
        let ask = || fetch(nginx.address, Request::get("/").header("host", "localhost"));
        let replies: FuturesUnordered<_> = (0..SENT).map(|_| ask()).collect();
        let replies = replies.take(expected.len()).map(|reply| reply.status().as_u16());
        let mut theirs: Vec<_> = replies.collect().await;
        theirs.sort();
        assert_eq!(theirs, expected, "nginx with{options}");

        let layer = layer(&named("one", &format!("limit = '1/min'; {fields}")));
        let mut calls: Vec<_> = (0..SENT).map(|_| Box::pin(code(&layer, get("/")))).collect();
        let ours: Vec<_> = calls.iter_mut().filter_map(|call| call.now_or_never()).collect();
        assert_eq!(ours, expected, "{fields}");
    }
}
