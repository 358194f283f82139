//! What the benchmarks share: the services that are compared, the timing, and the tables.

pub mod layers;
pub mod race;
pub mod table;

#[path = "../../tests/support"]
pub mod support {
    pub mod process;
    pub mod redis;
}

/// Whether the command line asks for the section or row `name`. No arguments ask for all.
pub fn wanted(name: &str) -> bool {
    std::env::args().len() == 1 || std::env::args().skip(1).any(|word| name.contains(&word))
}

/// A field of this process's status, such as `VmRSS`, in megabytes. It needs Linux.
pub fn megabytes(field: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("this benchmark needs Linux");
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1_024.0 / 1e6
}
