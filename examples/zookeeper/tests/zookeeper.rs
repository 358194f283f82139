//! Runs against Debian's `zookeeper` package, on a server of its own.

#[allow(dead_code)]
#[path = "../../../tests/support/process.rs"]
mod process;

use std::{
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use process::{Process, free_port};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tower_quota::{Backend, BackendStore, Change, Limiter, Reason, conformance};
use tower_quota_zookeeper::ZooKeeper;

struct Server {
    address: String,
    _process: Process,
    _folder: TempDir,
}

async fn start() -> Server {
    let (port, folder) = (free_port(), TempDir::new().unwrap());
    let config = format!(
        "dataDir=./data\nclientPortAddress=127.0.0.1\nclientPort={port}\nadmin.enableServer=false\n\
         preAllocSize=1024\n"
    );
    std::fs::write(folder.path().join("zoo.cfg"), config).unwrap();
    let mut java = Command::new("java");
    java.args(["-cp", "/usr/share/java/zookeeper.jar"]);
    java.args(["org.apache.zookeeper.server.ZooKeeperServerMain", "./zoo.cfg"]);
    let process = Process::spawn(java.current_dir(&folder).stdout(Stdio::null()));
    let (address, start) = (format!("127.0.0.1:{port}"), Instant::now());
    while ZooKeeper::new(&address).read(&["ready".into()]).await.is_err() {
        assert!(start.elapsed().as_secs() < 120, "ZooKeeper does not start; is it installed?");
    }
    Server { address, _process: process, _folder: folder }
}

#[tokio::test]
async fn it_conforms() {
    let server = start().await;
    let connect = || ZooKeeper::new(&server.address);
    conformance::check(&connect(), &connect()).await.unwrap();
}

/// A relay to `server` for one client, and the most reads that one call has had. ZooKeeper 3.8 has no cap on them.
async fn counting_relay(server: &Server) -> (String, watch::Receiver<usize>) {
    const MULTI_READ: [u8; 4] = 22i32.to_be_bytes();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, (most, seen)) = (listener.local_addr().unwrap().to_string(), watch::channel(0));
    let (mut replies, mut to_server) =
        TcpStream::connect(&server.address).await.unwrap().into_split();
    tokio::spawn(async move {
        let (mut calls, mut to_client) = listener.accept().await.unwrap().0.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut replies, &mut to_client).await });
        while let Ok(length) = calls.read_u32().await {
            let mut call = vec![0; length as usize];
            calls.read_exact(&mut call).await.unwrap();
            if call[4..8] == MULTI_READ {
                let reads = String::from_utf8_lossy(&call).matches("/tower-quota/").count();
                most.send_modify(|most| *most = reads.max(*most));
            }
            to_server.write_all(&[&length.to_be_bytes()[..], &call].concat()).await.unwrap();
        }
    });
    (address, seen)
}

#[tokio::test]
async fn a_large_batch_is_read_in_calls_of_at_most_a_thousand() {
    let server = start().await;
    let (address, most_reads) = counting_relay(&server).await;
    let backend = ZooKeeper::new(address);
    let keys: Vec<_> = (0..2_000).map(|n| format!("key{n}")).collect();
    let change = |key: &String| Change {
        key: key.clone(),
        expected: None,
        value: Some(key.clone().into()),
        ttl: Duration::from_secs(600),
    };
    assert!(backend.write(&keys.iter().map(change).collect::<Vec<_>>()).await.unwrap());
    let found = backend.read(&keys).await.unwrap().found;
    let values = found.into_iter().map(|record| String::from_utf8(record.unwrap().value).unwrap());
    assert_eq!(values.collect::<Vec<_>>(), keys);
    assert_eq!(backend.purge().await.unwrap(), 0);
    assert_eq!(*most_reads.borrow(), 1_000);
}

#[tokio::test]
async fn it_holds_the_lock_past_its_ttl_and_hands_it_on() {
    let server = start().await;
    let node = || {
        let store = BackendStore::new(ZooKeeper::new(&server.address));
        Limiter::builder("jobs").in_flight(1).store(store).build().unwrap()
    };
    let (one, other) = (node(), node());
    let first = one.check("report").await.unwrap();
    // A slot that is not renewed is free after 8 seconds.
    tokio::time::sleep(Duration::from_secs(10)).await;
    assert!(!first.is_lost());
    assert_eq!(other.check("report").await.unwrap_err().reason(), Reason::InFlight);

    let fence = first.fence();
    drop(first);
    let second = other.wait_for("report", 1, Duration::from_secs(5)).await.unwrap();
    assert!(second.fence() > fence);
}
