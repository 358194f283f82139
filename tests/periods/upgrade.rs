//! What 0.1.0 stored, and a fleet that runs both versions. `script-0.1.0.lua` is that version's script as it
//! sent it to Redis, so every byte that the old node writes here is one that it wrote.

use std::time::SystemTime;

use bytes::BufMut;
use tower_quota::{Algorithm, Limiter};

use crate::{
    common::{DAY, secs},
    site::*,
    support::http::{CLIENT, passes},
};

const TAKE: u8 = 1;

const BLOCK: u8 = 7;

/// A node of 0.1.0 with the rule `api`, by address.
struct OldNode<'a> {
    site: &'a Site,
    /// 1 to 5 are the algorithms in their declared order, and 6 is `in_flight`.
    kind: u8,
    count: u32,
    seconds: u64,
}

impl<'a> OldNode<'a> {
    fn new(site: &'a Site, algorithm: Algorithm, count: u32, seconds: u64) -> Self {
        Self { site, kind: algorithm as u8 + 1, count, seconds }
    }

    fn key(&self) -> String {
        format!("tq:{{{CLIENT}}}:api:v1{}u5r1", char::from(b"tlfsgi"[usize::from(self.kind) - 1]))
    }

    /// Whether the action passed.
    fn run(&self, action: u8, cost: u32, nanos: f64) -> bool {
        let period = self.seconds as f64 * 1e9;
        let span = if self.kind <= 2 { period * 16.0 / f64::from(self.count) } else { period };
        let mut batch = vec![
            1,
            0,
            1,
            0,
            1,
            0,
            0,
            action,
            [0, 0, 1, 1, 2, 3][usize::from(self.kind) - 1],
            self.kind,
        ];
        batch.put_u32_le(self.count);
        batch.put_f64_le(span);
        [cost, cost].into_iter().for_each(|number| batch.put_u32_le(number));
        batch.put_slice(&[1, 0]);
        [0.0, 0.0, 0.0, nanos, 0.0].into_iter().for_each(|number| batch.put_f64_le(number));

        let now = self.site.clock.now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_micros()
            as u64;
        let client = redis::Client::open(self.site.redis.as_ref().unwrap().url()).unwrap();
        let mut command = redis::cmd("EVAL");
        command.arg(include_str!("script-0.1.0.lua")).arg(1).arg(self.key()).arg(batch).arg(now);
        let reply: Vec<u8> = command.query(&mut client.get_connection().unwrap()).unwrap();
        assert_ne!(reply, [2], "0.1.0 takes the value for a foreign one");
        reply[0] == 0x71 || reply[9..17] == 1f64.to_le_bytes()
    }

    fn passes(&self, count: usize) -> usize {
        (0..count).filter(|_| self.run(TAKE, 1, 0.0)).count()
    }
}

const AT_ONCE: [Algorithm; 4] = [
    Algorithm::TokenBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindow,
    Algorithm::SlidingLog,
];

async fn left(limiter: &Limiter) -> u64 {
    limiter.peek(CLIENT).await.remaining()
}

#[tokio::test]
async fn usage_and_blocks_that_it_stored_open_whole() {
    let site = Site::on_redis();
    for (algorithm, name) in AT_ONCE.into_iter().zip(ALGORITHMS) {
        let old = OldNode::new(&site, algorithm, 10, 3_600);
        assert_eq!(old.passes(6), 6);
        old.run(BLOCK, 0, 30e9);
        let new = site.node(&rule(&format!("limit = '10/hour'; algorithm = '{name}'")));
        let limiter = new.handle().limiter("api").unwrap();
        assert_eq!(limiter.peek(CLIENT).await.retry_after(), Some(secs(30)), "{name}");
        site.wait(30);
        assert_eq!(passes(&new, CLIENT, 9).await, 4, "{name}");
    }
}

#[tokio::test]
async fn both_versions_keep_one_limit_under_every_feature_that_they_share() {
    let site = Site::on_redis();
    let counted = "count = [200]; block_for = '1m'; reveal_key = true";
    for extra in ["", counted, "overrides = { '198.51.100.9' = '5/day' }"] {
        site.redis.as_ref().unwrap().run::<()>(&["FLUSHALL"]);
        for (algorithm, name) in AT_ONCE.into_iter().zip(ALGORITHMS) {
            let old = OldNode::new(&site, algorithm, 10, 3_600);
            let new =
                site.node(&rule(&format!("limit = '10/hour'; algorithm = '{name}'; {extra}")));
            let mut passed = 0;
            for _ in 0..8 {
                passed += passes(&new, CLIENT, 1).await + old.passes(1);
            }
            assert_eq!(passed, 10, "{name}, {extra}");
        }
    }
}

#[tokio::test]
async fn both_versions_share_their_slots() {
    let site = Site::on_redis();
    let old = OldNode { site: &site, kind: 6, count: 3, seconds: 8 };
    let new = site.node(&rule("in_flight = 3")).handle().limiter("api").unwrap();
    assert_eq!(old.passes(1), 1);
    let _held = new.check(CLIENT).await.unwrap();
    assert_eq!(old.passes(3), 1);
    assert!(new.check(CLIENT).await.is_err());
}

#[tokio::test]
async fn a_long_quotas_bucket_carries_into_its_window() {
    let site = Site::on_redis();
    let old = OldNode::new(&site, Algorithm::TokenBucket, 1_000, 30 * DAY);
    assert!(old.run(TAKE, 600, 0.0));
    // The bucket refills 100 in this time.
    site.wait(3 * DAY);
    let limiter = site.node(&rule("limit = '1000/month'")).handle().limiter("api").unwrap();
    assert_eq!([left(&limiter).await, left(&limiter).await], [500, 500]);
    _ = limiter.check_n(CLIENT, 150).await.unwrap();

    let redis = site.redis.as_ref().unwrap();
    assert!(redis.run::<u64>(&["TTL", &old.key()]) <= 19 * DAY, "the bucket's TTL was extended");
    redis.run::<()>(&["DEL", &old.key()]);
    assert_eq!(left(&limiter).await, 350);

    assert!(!redis.run::<bool>(&["EXISTS", &old.key()]));
    site.wait(28 * DAY);
    assert_eq!(left(&limiter).await, 1_000);
}
