//! The manual: one page for each task.
//!
//! 1. [Getting started](getting_started), and the usual mistakes
//! 2. [Writing rules](rules)
//! 3. [Running behind a proxy](proxies)
//! 4. [Using a store, and when it fails](stores)
//! 5. [Billing from the counts](billing)
//! 6. [Handling overload and scale](overload_and_scale)
//! 7. [Operating](operating)
//! 8. [Choosing limits with the command line](command_line)
//! 9. [Moving from tower_governor or nginx](migrating)

/// A page's own link definitions name files. Markdown takes the first definition of a label, so those in `links.md`
/// replace them with paths in this crate.
macro_rules! pages {
    ($($name:ident: $file:literal,)+) => {$(
        #[doc = include_str!("links.md")]
        #[doc = include_str!(concat!("../../docs/", $file))]
        pub mod $name {}
    )+};
}

pages! {
    getting_started: "getting-started.md",
    rules: "rules.md",
    proxies: "proxies.md",
    stores: "stores.md",
    billing: "billing.md",
    overload_and_scale: "overload-and-scale.md",
    operating: "operating.md",
    command_line: "command-line.md",
    migrating: "migrating.md",
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
