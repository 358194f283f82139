//! Needs the features `config` and `redis`.

fn main() {
    let text = "[[rule]]\nname = 'api'\nlimit = '100/s'\nprefetch = true";
    println!("{}", text.parse::<tower_quota::Rules>().unwrap_err());
}
