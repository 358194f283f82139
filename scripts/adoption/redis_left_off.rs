//! Needs the features `redis` and `redis-cluster`.

fn main() {
    println!("{}", tower_quota::RedisStore::open("redis+cluster://127.0.0.1:7000").unwrap_err());
}
