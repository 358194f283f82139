//! Real Redis processes on free loopback ports. `REDIS_SERVER` names the binary, to try another.

#[path = "proxy.rs"]
mod proxy;

use std::{
    net::{Ipv4Addr, TcpStream},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use redis::FromRedisValue;
use tempfile::TempDir;

#[allow(unused_imports, reason = "not every suite uses it")]
pub use self::proxy::Proxy;
use super::process::{Process, free_port};

pub struct Redis {
    pub port: u16,
    pub process: Process,
    flags: Vec<String>,
    folder: TempDir,
}

fn wait_for(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "still waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl Redis {
    pub fn start() -> Self {
        Self::with_config("", &[])
    }

    /// A server with these lines in its configuration file, and these flags.
    pub fn with_config(config: &str, flags: &[&str]) -> Self {
        let (port, folder) = (free_port(), TempDir::new().unwrap());
        let config = format!("bind 127.0.0.1\nport {port}\nsave \"\"\n{config}\n");
        std::fs::write(folder.path().join("redis.conf"), config).unwrap();
        let flags: Vec<_> = flags.iter().map(|&flag| flag.to_owned()).collect();
        Self { port, process: Self::launch(port, &folder, &flags), flags, folder }
    }

    fn launch(port: u16, folder: &TempDir, flags: &[String]) -> Process {
        let mut command =
            Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
        command.arg("redis.conf").args(flags).current_dir(folder).stdout(Stdio::null());
        let process = Process::spawn(&mut command);
        wait_for("Redis to listen", || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok());
        process
    }

    /// Kills it if it runs, and starts it again on the same port, with what it last saved.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Self::launch(self.port, &self.folder, &self.flags);
    }

    /// Where it saves its data.
    pub fn dump_file(&self) -> std::path::PathBuf {
        self.folder.path().join("dump.rdb")
    }

    pub fn restart_empty(&mut self) {
        self.process.kill();
        _ = std::fs::remove_file(self.dump_file());
        self.restart();
    }

    /// Makes it evict keys until it uses this many bytes at most.
    pub fn evict_down_to(&self, bytes: u64, policy: &str) {
        self.run::<()>(&["CONFIG", "SET", "maxmemory-eviction-tenacity", "100"]);
        self.run::<()>(&["CONFIG", "SET", "maxmemory-policy", policy]);
        self.run::<()>(&["CONFIG", "SET", "maxmemory", &bytes.to_string()]);
        self.run::<()>(&["CONFIG", "SET", "maxmemory", "0"]);
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn try_run<T: FromRedisValue>(&self, words: &[&str]) -> redis::RedisResult<T> {
        let mut connection = redis::Client::open(self.url())?.get_connection()?;
        redis::cmd(words[0]).arg(&words[1..]).query(&mut connection)
    }

    #[track_caller]
    pub fn run<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.try_run(words).unwrap()
    }

    /// One field of `INFO`. A sentinel that changes a server's role cuts its clients off, so this asks twice if need be.
    pub fn info(&self, field: &str) -> Option<String> {
        let ask = || self.try_run::<String>(&["INFO", "all"]);
        let info = ask().or_else(|_| ask()).unwrap();
        info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).map(str::to_owned)
    }

    /// How often a command, named in lower case, has been called.
    pub fn calls(&self, command: &str) -> u64 {
        let stats = self.info(&format!("cmdstat_{command}")).unwrap_or("calls=0".into());
        stats.split([',', '=']).nth(1).unwrap().parse().unwrap()
    }
}

/// Three primaries, followed by a replica of each if asked for.
pub struct Cluster {
    pub nodes: Vec<Redis>,
}

impl Cluster {
    pub fn start(with_replicas: bool) -> Self {
        let config = "cluster-enabled yes\ncluster-node-timeout 2000\ncluster-require-full-coverage no\n\
                      repl-diskless-sync-delay 0";
        let count = if with_replicas { 6 } else { 3 };
        let nodes: Vec<_> = (0..count).map(|_| Redis::with_config(config, &[])).collect();
        for (index, node) in nodes.iter().enumerate() {
            let slots =
                (0..16_384).filter(|slot| slot * 3 / 16_384 == index).map(|slot| slot.to_string());
            let slots: Vec<_> = slots.collect();
            node.run::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
            if index < 3 {
                let words =
                    ["CLUSTER", "ADDSLOTS"].into_iter().chain(slots.iter().map(String::as_str));
                node.run::<()>(&words.collect::<Vec<_>>());
            }
        }
        for (index, node) in nodes.iter().enumerate() {
            for other in &nodes[..index] {
                node.run::<()>(&["CLUSTER", "MEET", "127.0.0.1", &other.port.to_string()]);
            }
        }
        for (primary, replica) in nodes.iter().zip(&nodes[3..]) {
            let id: String = primary.run(&["CLUSTER", "MYID"]);
            wait_for("the nodes to meet", || {
                replica.try_run::<()>(&["CLUSTER", "REPLICATE", &id]).is_ok()
            });
            wait_for("a replica to sync", || {
                replica.info("master_link_status").as_deref() == Some("up")
            });
        }
        for node in &nodes {
            wait_for("the cluster to form", || {
                let info: String = node.run(&["CLUSTER", "INFO"]);
                let replicas = node.run::<String>(&["CLUSTER", "NODES"]).matches("slave").count();
                info.contains("cluster_state:ok")
                    && info.contains("slots_ok:16384")
                    && replicas == count - 3
            });
        }
        Self { nodes }
    }

    pub fn url(&self) -> String {
        format!("redis+cluster://{}", hosts(&self.nodes))
    }
}

/// A primary, its replica and three sentinels, which know it as `main`.
pub struct Sentinels {
    pub primary: Redis,
    pub replica: Redis,
    pub sentinels: Vec<Redis>,
}

impl Sentinels {
    pub fn start() -> Self {
        let primary = Redis::with_config("repl-diskless-sync-delay 0", &[]);
        let replica = Redis::with_config(&format!("replicaof 127.0.0.1 {}", primary.port), &[]);
        wait_for("the replica to sync", || {
            replica.info("master_link_status").as_deref() == Some("up")
        });
        let config = format!(
            "sentinel monitor main 127.0.0.1 {} 2\nsentinel down-after-milliseconds main 2000\n\
             sentinel failover-timeout main 4000",
            primary.port
        );
        let sentinels: Vec<_> =
            (0..3).map(|_| Redis::with_config(&config, &["--sentinel"])).collect();
        for sentinel in &sentinels {
            wait_for("the sentinels to meet", || {
                sentinel.info("master0").is_some_and(|seen| seen.contains("slaves=1,sentinels=3"))
            });
        }
        Self { primary, replica, sentinels }
    }

    /// Kills the primary, and restarts it empty once the replica has taken its place.
    pub fn fail_over(&mut self) {
        self.primary.process.kill();
        wait_for("the promotion", || self.replica.info("role").as_deref() == Some("master"));
        std::mem::swap(&mut self.primary, &mut self.replica);
        self.replica.restart_empty();
    }

    pub fn url(&self) -> String {
        format!("redis+sentinel://{}/main", hosts(&self.sentinels))
    }
}

fn hosts(servers: &[Redis]) -> String {
    let hosts: Vec<_> = servers.iter().map(|server| format!("127.0.0.1:{}", server.port)).collect();
    hosts.join(",")
}
