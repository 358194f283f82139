//! The documents' links lead somewhere, both in the repository and in the API docs.

use std::path::Path;

use pulldown_cmark::{BrokenLink, Event, Options, Parser, Tag};

use crate::documents::{ROOT, pages, read};

/// The targets of the links and images in `text`.
fn links(text: &str) -> Vec<String> {
    let undefined = |link: BrokenLink<'_>| panic!("[{}] is not defined", link.reference);
    let events =
        Parser::new_with_broken_link_callback(text, Options::ENABLE_TABLES, Some(undefined));
    events
        .filter_map(|event| match event {
            Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                Some(dest_url.to_string())
            }
            _ => None,
        })
        .collect()
}

fn has_heading(text: &str, anchor: &str) -> bool {
    let mut headings = text.lines().filter_map(|line| line.strip_prefix('#')?.split_once(' '));
    headings.any(|(_, heading)| {
        let words = heading.replace(|c: char| !c.is_alphanumeric() && !"-_ ".contains(c), "");
        words.to_lowercase().replace(' ', "-") == anchor
    })
}

#[test]
fn every_link_names_a_file_and_a_heading_that_exist() {
    for page in pages(&["", "docs", "docs/internals"]) {
        for link in links(&read(&page)).iter().filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(Path::new(ROOT).join(&target).exists(), "{page:?}: {link}");
            assert!(anchor.is_empty() || has_heading(&read(target), anchor), "{page:?}: {link}");
        }
    }
}

/// Where a link of a page in `docs/` must lead in the API docs. They have a module for each such page, and docs.rs
/// shows the package's other files as source.
fn in_the_api_docs(link: &str) -> String {
    const SOURCE: &str = "https://docs.rs/crate/tower-quota/latest/source";
    match link.split_once(".md") {
        Some((page, _)) if page.starts_with("../") => format!("{SOURCE}/{}.md", &page[3..]),
        Some((page, _)) if page.contains('/') => format!("{SOURCE}/docs/{page}.md"),
        Some((page, anchor)) => format!("crate::manual::{}{anchor}", page.replace('-', "_")),
        None if link.starts_with('#') || link.starts_with("https://") => link.into(),
        None => panic!("the API docs have no {link}"),
    }
}

#[test]
fn the_api_docs_have_every_page_with_the_same_links() {
    let (module, definitions) = (read("src/manual/mod.rs"), read("src/manual/links.md"));
    for page in pages(&["docs"]) {
        assert!(module.contains(&format!("{:?}", page.file_name().unwrap())), "{page:?}");
        let text = read(&page);
        let expected: Vec<_> = links(&text).iter().map(|link| in_the_api_docs(link)).collect();
        assert_eq!(links(&format!("{definitions}{text}")), expected, "{page:?}");
    }
}
