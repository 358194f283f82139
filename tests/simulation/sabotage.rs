//! A store that takes one mechanism out of its node, to show that the simulation notices.

use tower_quota::{BackendStore, Charge, Charging, MemoryStore, Store, StoreStatus};

use crate::{network::Link, scenario::Fault};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Without {
    /// A refund or a release is forgotten if the database is out of reach.
    KeptSettlements,
    /// What a node admitted or blocked by itself is forgotten.
    WriteBack,
    /// The database is not told what it has lost.
    Merges,
}

pub struct Saboteur {
    without: Option<Without>,
    link: Link,
    store: BackendStore<Link>,
}

/// The start of a charge's action, such as `Take` or `Refund(`.
fn action(charge: &Charge) -> String {
    format!("{charge:?}").split_once("action: ").unwrap().1.into()
}

impl Saboteur {
    pub fn new(link: Link, without: Option<Without>) -> Self {
        Self { without, store: BackendStore::new(link.clone()), link }
    }

    fn trace(&self, charge: &Charge) {
        self.link.network.trace(|| {
            let action = action(charge);
            let (action, _) = action.split_once(", need").unwrap();
            format!("node {} sends {} {} {action}", self.link.node, charge.rule(), charge.key())
        });
    }
}

impl Store for Saboteur {
    fn charge(&self, charges: Vec<Charge>) -> Charging {
        charges.iter().for_each(|charge| self.trace(charge));
        self.store.charge(charges)
    }

    fn settle(&self, charge: Charge) {
        self.trace(&charge);
        let is = |name| action(&charge).starts_with(name);
        let is_forgotten = match self.without {
            Some(Without::KeptSettlements) => {
                is("Refund") && self.link.lasts(Fault::Refused).is_some()
            }
            Some(Without::WriteBack) => is("Backdate") || is("Block"),
            Some(Without::Merges) => is("Merge"),
            _ => false,
        };
        // The limiter sends a charge again until some store has run it.
        if is_forgotten { MemoryStore::new().settle(charge) } else { self.store.settle(charge) }
    }

    fn nodes(&self) -> u32 {
        self.store.nodes()
    }

    fn status(&self) -> Option<StoreStatus> {
        self.store.status()
    }
}
