//! What the documents show is what the crate takes.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tower_quota::Rules;

use crate::site::rule;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub fn read(path: impl AsRef<Path>) -> String {
    let path = Path::new(ROOT).join(path);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The Markdown files in `folders`, by their paths from the root.
pub fn pages(folders: &[&str]) -> Vec<PathBuf> {
    let files = folders.iter().flat_map(|folder| {
        let files = fs::read_dir(Path::new(ROOT).join(folder)).unwrap();
        files.map(move |file| Path::new(folder).join(file.unwrap().file_name()))
    });
    let pages: Vec<_> = files.filter(|file| file.extension() == Some("md".as_ref())).collect();
    assert!(!pages.is_empty());
    pages
}

#[test]
fn every_toml_block_is_a_rules_file() {
    let mut blocks = 0;
    for page in pages(&["", "docs", "docs/internals"]) {
        for block in read(&page).split("```toml\n").skip(1) {
            let block = block.split("```").next().unwrap();
            block
                .parse::<Rules>()
                .map(drop)
                .unwrap_or_else(|error| panic!("{page:?}: {error}\n{block}"));
            blocks += 1;
        }
    }
    assert!(blocks > 0);
    assert!(read("examples/rules.toml").parse::<Rules>().is_ok());
}

#[test]
fn the_manual_has_every_field_and_setting() {
    let manual = read("docs/rules.md");
    for text in [rule("unknown = 1"), "unknown = 1".into()] {
        let error = text.parse::<Rules>().unwrap_err().to_string();
        for field in error.split_once("there are ").unwrap().1.split(", ") {
            assert!(manual.contains(&format!("\n| `{field}` |")), "{field}");
        }
    }
}

#[test]
fn the_manual_has_every_alert() {
    let (alerts, manual) = (read("monitoring/alerts.yml"), read("docs/operating.md"));
    let alerts: Vec<_> = alerts.lines().filter_map(|line| line.split_once("- alert: ")).collect();
    assert!(!alerts.is_empty());
    for (_, alert) in alerts {
        assert!(manual.contains(&format!("| `{alert}` |")), "{alert}");
    }
}
