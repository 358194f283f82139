//! TLS with generated certificates.

use std::sync::{Arc, Mutex};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tower_quota::{Limiter, Quota, Reason, RedisCertificates, RedisStoreBuilder};

use crate::{
    common::*,
    support::{eventually, logs::Logs, process::free_port, redis::Redis},
};

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new(name: &str) -> Self {
        let mut params = CertificateParams::new([]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate for `host`, and its key.
    fn issue(&self, host: &str) -> (String, String) {
        let (params, key) =
            (CertificateParams::new([host.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    /// What a server that is called `host` reads from its files.
    fn files(&self, host: &str) -> [String; 3] {
        let (certificate, key) = self.issue(host);
        [self.pem(), certificate, key]
    }
}

/// A Redis with a second port for TLS.
struct Server {
    redis: Redis,
    port: u16,
    folder: TempDir,
}

impl Server {
    fn start(files: [String; 3], config: &str) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        let config = format!("{}tls-port {port}\n{config}", Self::write(&folder, files));
        Self { redis: Redis::with_config(&config, &[]), port, folder }
    }

    /// Writes the files, and returns the lines of configuration that name them.
    fn write(folder: &TempDir, files: [String; 3]) -> String {
        let line = |(name, pem): (&str, String)| {
            let path = folder.path().join(name);
            std::fs::write(&path, pem).unwrap();
            format!("tls-{name}-file {}\n", path.display())
        };
        ["ca-cert", "cert", "key"].into_iter().zip(files).map(line).collect()
    }

    fn cluster_node(files: [String; 3], config: &str) -> Self {
        let config = format!(
            "{ANY_CLIENT}\ncluster-enabled yes\ntls-cluster yes\ncluster-announce-ip 127.0.0.1\n{config}"
        );
        Self::start(files, &config)
    }

    /// A cluster node that holds every hash slot.
    async fn cluster(files: [String; 3], config: &str) -> Self {
        let server = Self::cluster_node(files, config);
        let slots: Vec<_> = (0..16_384).map(|slot| slot.to_string()).collect();
        let words = ["CLUSTER", "ADDSLOTS"].into_iter().chain(slots.iter().map(String::as_str));
        server.redis.run::<()>(&words.collect::<Vec<_>>());
        eventually("the slots", async || server.redis.try_run::<()>(&["GET", "any"]).is_ok()).await;
        server
    }
}

const ANY_CLIENT: &str = "tls-auth-clients no";

fn limiter(builder: RedisStoreBuilder) -> Limiter {
    strict("api", Quota::per_month(3), &builder.open().unwrap()).build().unwrap()
}

/// Checks that the store is refused, and that one line of the log has each of `needles`.
async fn is_refused(builder: RedisStoreBuilder, needles: &[&str]) {
    let (logs, limiter) = (Logs::capture(), limiter(builder));
    assert_eq!(reason(&limiter, "bob").await, Some(Reason::StoreUnavailable));
    eventually("the cause", async || logs.count("lost Redis") > 0).await;
    assert!(needles.iter().all(|needle| logs.count(needle) == 1), "{}", logs.text());
}

#[tokio::test]
async fn the_server_is_checked_a_certificate_is_presented_and_no_provider_is_installed() {
    let authority = Authority::new("ours");
    let server = Server::start(authority.files("127.0.0.1"), "");
    let (certificate, key) = authority.issue("node");
    let trusting = |host: &str, root: &Authority| {
        let builder =
            patient(&format!("rediss://{host}:{}", server.port)).root_certificate(root.pem());
        builder.client_certificate(&*certificate, &*key)
    };
    assert_eq!(admitted(&limiter(trusting("127.0.0.1", &authority)), "ann", 5).await, 3);
    is_refused(trusting("127.0.0.1", &Authority::new("theirs")), &["UnknownIssuer"]).await;
    is_refused(trusting("localhost", &authority), &["not valid for name"]).await;
    is_refused(patient(&format!("redis://127.0.0.1:{}", server.port)), &["rediss"]).await;
    assert!(CryptoProvider::get_default().is_none());
}

#[test]
fn no_feature_of_ours_chooses_a_provider_for_the_program() {
    let mut tree = std::process::Command::new(env!("CARGO"));
    tree.args([
        "tree",
        "--offline",
        "--features",
        "redis-tls",
        "--edges",
        "normal",
        "--prefix",
        "none",
    ]);
    let tree = tree
        .args(["--format", "{p} {f}"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    let tree = String::from_utf8(tree.stdout).unwrap();
    let rustls = tree.lines().find(|line| line.starts_with("rustls v")).unwrap();
    assert!(!rustls.contains("ring") && !rustls.contains("aws"), "{rustls}");
}

#[tokio::test]
async fn a_self_signed_server_needs_insecure_in_the_url() {
    let own = rcgen::generate_simple_self_signed(["elsewhere.example".to_owned()]).unwrap();
    let files = [own.cert.pem(), own.cert.pem(), own.signing_key.serialize_pem()];
    let (single, cluster) =
        (Server::start(files.clone(), ANY_CLIENT), Server::cluster(files, "").await);
    for url in [
        format!("rediss://127.0.0.1:{}", single.port),
        format!("rediss+cluster://127.0.0.1:{}", cluster.port),
    ] {
        is_refused(patient(&url), &["#insecure"]).await;
        assert_eq!(admitted(&limiter(patient(&format!("{url}#insecure"))), "ann", 5).await, 3);
    }
}

#[tokio::test]
async fn a_cluster_that_announces_addresses_is_checked_by_the_name_in_the_url() {
    let authority = Authority::new("ours");
    let server = Server::cluster(authority.files("localhost"), "").await;
    let store = patient(&format!("rediss+cluster://localhost:{}", server.port));
    assert_eq!(admitted(&limiter(store.root_certificate(authority.pem())), "ann", 5).await, 3);
    assert!(server.redis.run::<String>(&["CLUSTER", "NODES"]).contains("127.0.0.1:"));
}

#[tokio::test]
async fn a_cluster_node_is_checked_by_the_host_name_that_it_announces() {
    let authority = Authority::new("ours");
    let primary = Server::cluster(
        authority.files("shard.example"),
        "cluster-announce-hostname shard.example",
    )
    .await;
    let seed = Server::cluster_node(authority.files("localhost"), "");
    seed.redis.run::<()>(&["CLUSTER", "MEET", "127.0.0.1", &primary.port.to_string()]);
    let slots = || format!("{:?}", seed.redis.run::<redis::Value>(&["CLUSTER", "SLOTS"]));
    eventually("the nodes to meet", async || slots().contains("shard.example")).await;
    let store = patient(&format!("rediss+cluster://localhost:{}", seed.port));
    assert_eq!(admitted(&limiter(store.root_certificate(authority.pem())), "ann", 5).await, 3);
}

#[tokio::test]
async fn renewed_certificates_are_fetched_for_the_next_connection() {
    let current = Arc::new(Mutex::new(Authority::new("first")));
    let server = Server::start(current.lock().unwrap().files("127.0.0.1"), "");
    let authority = current.clone();
    let limiter =
        limiter(patient(&format!("rediss://127.0.0.1:{}", server.port)).certificates(move || {
            let [root, certificate, key] = authority.lock().unwrap().files("node");
            let certificates = RedisCertificates::new().root_certificate(root);
            std::future::ready(Ok::<_, String>(certificates.client_certificate(certificate, key)))
        }));
    assert_eq!(admitted(&limiter, "ann", 2).await, 2);

    *current.lock().unwrap() = Authority::new("second");
    Server::write(&server.folder, current.lock().unwrap().files("127.0.0.1"));
    // Any change of a TLS setting makes Redis read its files again.
    server.redis.run::<()>(&["CONFIG", "SET", "tls-session-caching", "no"]);
    assert_eq!(server.redis.run::<u32>(&["CLIENT", "KILL", "TYPE", "normal"]), 1);
    reaches_store(&limiter).await;
    assert_eq!(admitted(&limiter, "ann", 2).await, 1);
}
