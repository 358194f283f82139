//! `RateLimit-Policy` for each combination of rules and tiers that requests meet, made once.

use std::sync::OnceLock;

use http::HeaderValue;

/// Beyond this many combinations, a request's field is joined anew.
const PLACES: usize = 256;
/// How many places a combination is looked for in.
const PROBES: usize = 8;

/// Each tier of each rule has a random one. That of a combination is their sum.
pub(super) type Fingerprint = u64;

/// It belongs to one set of rules, and is freed with them.
#[derive(Debug)]
pub(crate) struct Policies(Box<[OnceLock<Box<Joined>>; PLACES]>);

#[derive(Debug)]
struct Joined {
    fingerprint: Fingerprint,
    field: HeaderValue,
}

impl Default for Policies {
    fn default() -> Self {
        Self(Box::new([const { OnceLock::new() }; PLACES]))
    }
}

impl Policies {
    /// The field of this combination, which `join` makes.
    #[inline(always)]
    pub(super) fn get(
        &self,
        fingerprint: Fingerprint,
        join: impl Fn() -> HeaderValue,
    ) -> HeaderValue {
        let first = (fingerprint >> 56) as usize;
        for place in first..first + PROBES {
            let joined = self.0[place % PLACES]
                .get_or_init(|| Box::new(Joined { fingerprint, field: join() }));
            if joined.fingerprint == fingerprint {
                return joined.field.clone();
            }
        }
        join()
    }
}

#[cfg(test)]
mod tests {
    use super::Policies;

    #[test]
    fn each_combination_gets_its_own_field_also_once_all_places_are_taken() {
        let policies = Policies::default();
        for number in (0..2_000u64).chain(0..2_000) {
            let fingerprint = fastrand::Rng::with_seed(number).u64(..);
            assert_eq!(policies.get(fingerprint, || number.into()), number.to_string());
        }
    }
}
