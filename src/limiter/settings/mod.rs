//! A limit's settings, and their checks.

mod spec;
mod twins;
mod validate;

pub use self::spec::Scope;
pub(crate) use self::spec::{Spec, spec_setters};
pub(super) use self::{twins::Registration, validate::LONGEST};
