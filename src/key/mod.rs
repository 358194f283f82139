//! Who a request is counted under.

mod borrowed;
mod keying;
mod network;
pub(crate) mod normal;
mod text;
mod value;

pub(crate) use self::borrowed::KeyRef;
pub use self::value::Key;
pub(crate) use self::{
    keying::{Keying, NoClient, Part},
    network::{IPV4_PREFIX, IPV6_PREFIX, Network, unwrap_ipv4},
    text::LONG,
    value::{Form, Joiner},
};
