//! Imports go only down the floors of docs/internals/architecture.md, and no files import each other in a circle.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::{Item, UseTree, Visibility, visit::Visit};

/// From the top. Every other module is vocabulary, and lies below all of these.
const FLOORS: [&str; 10] = [
    "config",
    "layer",
    "response",
    "rule",
    "extract",
    "limiter",
    "remote",
    "store",
    "table",
    "algorithm",
];

/// A path from the crate's root, such as `["store", "local", "Table"]`.
type Name = Vec<String>;

/// What one file names. Its tests are left out.
#[derive(Default)]
struct File {
    module: Name,
    imports: Vec<Name>,
    re_exports: Vec<Name>,
    items: BTreeSet<String>,
}

impl File {
    /// `path` from the crate's root, unless it leads out of the crate.
    fn absolute(&self, path: &[String]) -> Option<Name> {
        let supers = path.iter().take_while(|part| *part == "super").count();
        match path.first()?.as_str() {
            "crate" => Some(path[1..].to_vec()),
            "self" => Some([&self.module, &path[1..]].concat()),
            "super" => Some([&self.module[..self.module.len() - supers], &path[supers..]].concat()),
            _ => None,
        }
    }
}

fn leaves(tree: &UseTree) -> Vec<Name> {
    match tree {
        UseTree::Path(path) => leaves(&path.tree)
            .into_iter()
            .map(|rest| [vec![path.ident.to_string()], rest].concat())
            .collect(),
        UseTree::Group(group) => group.items.iter().flat_map(leaves).collect(),
        UseTree::Name(syn::UseName { ident }) | UseTree::Rename(syn::UseRename { ident, .. }) => {
            vec![vec![ident.to_string()]]
        }
        UseTree::Glob(_) => vec![vec!["*".into()]],
    }
}

impl Visit<'_> for File {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(_) => return,
            Item::Use(item) => {
                let names: Vec<_> =
                    leaves(&item.tree).iter().filter_map(|path| self.absolute(path)).collect();
                let is_private = matches!(item.vis, Visibility::Inherited);
                if is_private { &mut self.imports } else { &mut self.re_exports }.extend(names);
            }
            Item::Struct(syn::ItemStruct { ident, .. })
            | Item::Enum(syn::ItemEnum { ident, .. })
            | Item::Trait(syn::ItemTrait { ident, .. })
            | Item::Type(syn::ItemType { ident, .. })
            | Item::Const(syn::ItemConst { ident, .. })
            | Item::Fn(syn::ItemFn { sig: syn::Signature { ident, .. }, .. }) => {
                _ = self.items.insert(ident.to_string())
            }
            _ => {}
        }
        syn::visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let parts: Name = path.segments.iter().map(|part| part.ident.to_string()).collect();
        self.imports.extend(self.absolute(&parts).filter(|_| parts.len() > 1));
        syn::visit::visit_path(self, path);
    }

    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn read(path: &Path, module: Name, files: &mut BTreeMap<Name, File>) {
    for entry in fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()) {
        let stem = entry.file_stem().unwrap().to_str().unwrap().to_owned();
        let is_own = stem == "mod" || stem == "lib";
        let module =
            if is_own { module.clone() } else { [module.clone(), vec![stem.clone()]].concat() };
        if entry.is_dir() {
            read(&entry, module, files);
        } else if entry.extension().is_some_and(|extension| extension == "rs")
            && !module.iter().any(|part| part.ends_with("tests"))
        {
            let mut file = File { module: module.clone(), ..File::default() };
            file.visit_file(&syn::parse_file(&fs::read_to_string(&entry).unwrap()).unwrap());
            files.insert(module, file);
        }
    }
}

/// The file that defines `name`, through any re-exports.
fn home(files: &BTreeMap<Name, File>, name: &[String]) -> Name {
    let depth = (0..=name.len()).rfind(|&depth| files.contains_key(&name[..depth])).unwrap();
    let (file, item) = (&files[&name[..depth]], name.get(depth));
    let passed_on = file.re_exports.iter().find_map(|export| {
        let (item, (last, from)) = (item?, export.split_last()?);
        let found = (last == item || last == "*")
            .then(|| home(files, &[from, std::slice::from_ref(item)].concat()))?;
        (last == item || files[&found].items.contains(item)).then_some(found)
    });
    passed_on.unwrap_or_else(|| file.module.clone())
}

/// The files that each file imports from.
fn graph() -> BTreeMap<Name, BTreeSet<Name>> {
    let mut files = BTreeMap::new();
    read(concat!(env!("CARGO_MANIFEST_DIR"), "/src").as_ref(), Vec::new(), &mut files);
    let imported = |file: &File| {
        file.imports
            .iter()
            .map(|name| home(&files, name))
            .filter(|home| *home != file.module)
            .collect()
    };
    let graph: BTreeMap<_, BTreeSet<_>> =
        files.iter().map(|(module, file)| (module.clone(), imported(file))).collect();
    let name = |text: &str| text.split("::").map(str::to_owned).collect::<Name>();
    assert!(
        graph[&name("layer::service")].contains(&name("limiter::evaluate")),
        "a re-export was not followed"
    );
    graph
}

#[test]
fn no_module_imports_from_a_floor_above_it() {
    let level = |module: &Name| {
        FLOORS
            .iter()
            .position(|floor| module.first().is_some_and(|top| top == floor))
            .unwrap_or(FLOORS.len())
    };
    for (file, imports) in graph().iter().filter(|(file, _)| !file.is_empty()) {
        for import in imports {
            assert!(level(import) >= level(file), "{file:?} imports {import:?}");
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut graph = graph();
    // A file that imports nothing that is left, or that nothing left imports, is in no circle.
    while let Some(file) = graph.iter().find_map(|(file, imports)| {
        let is_free = !imports.iter().any(|import| graph.contains_key(import))
            || !graph.values().any(|imports| imports.contains(file));
        is_free.then(|| file.clone())
    }) {
        graph.remove(&file);
    }
    let circles: Vec<_> = graph
        .iter()
        .map(|(file, imports)| {
            (
                file.join("::"),
                imports
                    .iter()
                    .filter(|it| graph.contains_key(*it))
                    .map(|it| it.join("::"))
                    .collect::<Vec<_>>(),
            )
        })
        .collect();
    assert!(circles.is_empty(), "{circles:?}");
}
