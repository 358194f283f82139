//! Results as Markdown tables.

pub fn heading(title: &str, columns: &[&str]) {
    println!("\n### {title}\n\n| {} |\n|{}", columns.join(" | "), " --- |".repeat(columns.len()));
}

#[macro_export]
macro_rules! row {
    ($($cell:expr),+ $(,)?) => {
        println!("| {} |", [$($cell.to_string()),+].join(" | "))
    };
}

pub fn ns(time: f64) -> String {
    format!("{time:.0} ns")
}

pub fn times(ratio: f64) -> String {
    format!("{ratio:.2}x")
}

/// A goal that a ratio should reach, and whether it did.
pub fn at_least(ratio: f64, goal: f64) -> String {
    format!("{goal}x: {}", if ratio >= goal { "met" } else { "missed" })
}

/// A bound that a ratio should keep to, and whether it did.
pub fn at_most(ratio: f64, bound: f64) -> String {
    format!("within {bound}x: {}", if ratio <= bound { "met" } else { "missed" })
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
