//! The script as Redis gets it, put together from the files under `lua/`.
//!
//! Redis makes a script's functions anew on every call. So the files that not every call needs are modules, which
//! run when they are first required.

use std::{fmt::Write, sync::LazyLock};

macro_rules! files {
    ($($name:literal),+) => {
        [$(($name, include_str!(concat!("../lua/", $name, ".lua")))),+]
    };
}

pub(super) struct Program {
    pub source: String,
    pub digest: String,
}

pub(super) static PROGRAM: LazyLock<Program> = LazyLock::new(|| {
    let mut modules = String::new();
    for (name, module) in
        files!["bucket", "window", "log", "slots", "amend", "extras", "ledger", "merge"]
    {
        // Writing to a string cannot fail.
        let _ = writeln!(modules, "if module_name == '{name}' then\n{module}end");
    }
    let [clock, context, operations, key_state, batch] =
        files!["clock", "context", "operations", "key_state", "batch"].map(|(_, source)| source);
    let source = format!(
        "local function server_time()\n{clock}return now\nend
{context}
local modules = {{}}
local function require(module_name)
  modules[module_name] = modules[module_name] or (function()\n{modules}end)()
  return modules[module_name]
end
{operations}{key_state}{batch}"
    );
    Program { digest: redis::Script::new(&source).get_hash().into(), source }
});
