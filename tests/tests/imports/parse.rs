//! Parses a crate's source files into its modules, with the names that each defines and the paths that each uses.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Expr, ExprLit, Item, ItemMod, Lit, UseTree};

/// The segments of a path. A module's own path omits `crate`, so the root's is empty.
pub(crate) type Segments = Vec<String>;
pub(crate) type Modules = BTreeMap<Segments, Module>;

#[derive(Default)]
pub(crate) struct Module {
    /// The names of its items, except child modules and imports.
    pub(crate) definitions: BTreeSet<String>,
    /// Each imported name with its path, as written.
    pub(crate) imports: Vec<(String, Segments)>,
    /// The paths of its glob imports, without the `*`.
    pub(crate) globs: Vec<Segments>,
    /// Every path in its imports, types, expressions and macro arguments.
    pub(crate) references: BTreeSet<Segments>,
}

/// Parses the crate whose root is `root_file`.
pub(crate) fn parse_crate(root_file: &Path) -> Modules {
    let mut modules = Modules::new();
    parse_file(&mut modules, Segments::new(), root_file, root_file.parent().unwrap());
    modules
}

fn parse_file(modules: &mut Modules, path: Segments, file: &Path, child_directory: &Path) {
    let source = fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    let syntax = syn::parse_file(&source).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    parse_items(modules, path, &syntax.items, file.parent().unwrap(), child_directory);
}

/// `#[path]` attributes are relative to `attribute_directory`, and other child modules are in `child_directory`.
fn parse_items(
    modules: &mut Modules,
    path: Segments,
    items: &[Item],
    attribute_directory: &Path,
    child_directory: &Path,
) {
    for item in items {
        let Item::Mod(child) = item else {
            if let Item::Macro(item) = item
                && let Some(name) = &item.ident
                && item.attrs.iter().any(|attribute| attribute.path().is_ident("macro_export"))
            {
                // `#[macro_export]` re-exports the macro from the crate root.
                let target = [&["crate".to_owned()], &path[..], &[name.to_string()]].concat();
                modules.entry(Segments::new()).or_default().imports.push((name.to_string(), target));
            }
            let module = modules.entry(path.clone()).or_default();
            module.definitions.extend(get_item_name(item));
            module.visit_item(item);
            continue;
        };
        let name = child.ident.to_string();
        let (directory, file) = (child_directory.join(&name), child_directory.join(format!("{name}.rs")));
        let child_path = [&path[..], &[name]].concat();
        if let Some((_, items)) = &child.content {
            parse_items(modules, child_path, items, &directory, &directory);
        } else if let Some(file) = get_path_attribute(child).map(|file| attribute_directory.join(file)) {
            parse_file(modules, child_path, &file, file.parent().unwrap());
        } else {
            let file = if file.exists() { file } else { directory.join("mod.rs") };
            parse_file(modules, child_path, &file, &directory);
        }
    }
    modules.entry(path).or_default();
}

fn get_path_attribute(module: &ItemMod) -> Option<PathBuf> {
    let attribute = module.attrs.iter().find(|attribute| attribute.path().is_ident("path"))?;
    let Expr::Lit(ExprLit { lit: Lit::Str(file), .. }) = &attribute.meta.require_name_value().ok()?.value else {
        return None;
    };
    Some(file.value().into())
}

fn get_item_name(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}

impl Module {
    fn add_use_tree(&mut self, mut path: Segments, tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Path(tree) => {
                path.push(tree.ident.to_string());
                return self.add_use_tree(path, &tree.tree);
            }
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.add_use_tree(path.clone(), tree)),
            UseTree::Glob(_) => {
                self.references.insert(path.clone());
                return self.globs.push(path);
            }
            UseTree::Name(tree) => (&tree.ident, None),
            UseTree::Rename(tree) => (&tree.ident, Some(tree.rename.to_string())),
        };
        if name != "self" {
            path.push(name.to_string());
        }
        self.references.insert(path.clone());
        self.imports.push((alias.unwrap_or_else(|| path.last().unwrap().clone()), path));
    }

    /// Adds every `a::b` sequence in `tokens`, which `syn` does not parse because they belong to a macro.
    fn add_macro_paths(&mut self, tokens: TokenStream) {
        let (mut paths, mut colon_count) = (Vec::<Segments>::new(), 0);
        for token in tokens {
            match (&token, paths.last_mut()) {
                (TokenTree::Ident(name), Some(path)) if colon_count == 2 => path.push(name.to_string()),
                (TokenTree::Ident(name), _) => paths.push(vec![name.to_string()]),
                (TokenTree::Group(group), _) => self.add_macro_paths(group.stream()),
                _ => {}
            }
            let is_colon = matches!(&token, TokenTree::Punct(punctuation) if punctuation.as_char() == ':');
            colon_count = if is_colon { colon_count + 1 } else { 0 };
        }
        self.references.extend(paths.into_iter().filter(|path| path.len() > 1));
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use_tree(Segments::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.references.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, invocation: &syn::Macro) {
        self.add_macro_paths(invocation.tokens.clone());
        visit::visit_macro(self, invocation);
    }
}
