//! `RateLimit-Policy` for each combination of rules and tiers that requests meet, made once.

use std::sync::OnceLock;

use http::HeaderValue;

/// Beyond this many combinations, a request's field is joined anew.
const PLACES: usize = 256;
/// How many places a combination is looked for in.
const PROBES: usize = 8;

/// A rule's index above one of its tiers'.
pub(super) type Item = u64;

/// It belongs to one set of rules, and is freed with them.
#[derive(Debug)]
pub(crate) struct Policies(Box<[OnceLock<Box<Joined>>; PLACES]>);

#[derive(Debug)]
struct Joined {
    items: Box<[Item]>,
    field: HeaderValue,
}

impl Default for Policies {
    fn default() -> Self {
        Self(Box::new([const { OnceLock::new() }; PLACES]))
    }
}

impl Policies {
    /// The field for `items`, which `join` makes.
    #[inline(always)]
    pub(super) fn get(&self, items: &[Item], join: impl Fn() -> HeaderValue) -> HeaderValue {
        let mix = |hash: u64, item: &Item| {
            (hash ^ item).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15)
        };
        let first = (items.iter().fold(0, mix) >> 56) as usize;
        for place in first..first + PROBES {
            let joined = self.0[place % PLACES]
                .get_or_init(|| Box::new(Joined { items: items.into(), field: join() }));
            if joined.items.iter().eq(items) {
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
            let items = [number / 50, number % 50];
            assert_eq!(policies.get(&items, || number.into()), number.to_string());
        }
    }
}
