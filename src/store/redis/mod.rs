//! The shared store in Redis.
//!
//! The `topology` says which server holds a charge's key. Each server has a queue, whose worker gives batches
//! to that server's `node` client. A `batch` is packed into script calls by the `codec`, and written to a
//! `connection`.

mod batch;
mod builder;
#[cfg(feature = "redis-cluster")]
mod cluster;
mod codec;
mod connection;
mod credentials;
#[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
mod discovery;
mod errors;
mod listing;
mod node;
#[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
mod routing;
#[cfg(feature = "redis-sentinel")]
mod sentinel;
mod settings;
mod sharding;
mod side;
mod store;
#[cfg(feature = "redis-tls")]
mod tls;
mod topology;
mod url;

#[cfg(feature = "redis-tls")]
pub use self::tls::RedisCertificates;
pub use self::{builder::RedisStoreBuilder, credentials::RedisCredentials, store::RedisStore};
