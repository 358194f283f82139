//! How well a request fits a condition.

/// A request can be ambiguous: its path has two spellings, it repeats a header, or a look-up is not
/// done yet. A limit applies on `Maybe`, and an exemption or priority needs `Yes`, so that
/// ambiguity never helps a client.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fit {
    No,
    Maybe,
    Yes,
}

impl Fit {
    /// `Maybe` if two readings of one request disagree.
    #[inline]
    pub(super) fn either(self, other: Self) -> Self {
        if self == other { self } else { Self::Maybe }
    }
}

impl From<bool> for Fit {
    #[inline]
    fn from(fits: bool) -> Self {
        if fits { Self::Yes } else { Self::No }
    }
}
