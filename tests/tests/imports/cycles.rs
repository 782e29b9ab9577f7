//! Resolves paths to their defining modules, and finds cycles among sibling modules.

use std::collections::{BTreeMap, BTreeSet};

use crate::parse::{Modules, Segments};

/// What a path resolves to.
enum Target {
    Module(Segments),
    /// An item that this module defines.
    Item(Segments),
}

/// The `(module, name)` lookups in progress. Glob imports can lead back to one of them.
type LookupStack = Vec<(Segments, String)>;

/// Resolves `path` as written in the module `scope`. Returns `None` for another crate's item or a local variable.
fn resolve_path(modules: &Modules, scope: &[String], path: &[String], stack: &mut LookupStack) -> Option<Target> {
    let mut module = scope.to_vec();
    for (index, segment) in path.iter().enumerate() {
        match segment.as_str() {
            "crate" => module.clear(),
            "super" => drop(module.pop()),
            "self" => {}
            name => match resolve_name(modules, &module, name, stack) {
                Some(Target::Module(child)) => module = child,
                // A macro may have generated the item.
                None if index > 0 => return Some(Target::Item(module)),
                target => return target,
            },
        }
    }
    Some(Target::Module(module))
}

fn resolve_name(modules: &Modules, scope: &[String], name: &str, stack: &mut LookupStack) -> Option<Target> {
    let (module, child) = (&modules[scope], [scope, &[name.to_owned()]].concat());
    if modules.contains_key(&child) {
        return Some(Target::Module(child));
    }
    if module.definitions.contains(name) {
        return Some(Target::Item(scope.to_vec()));
    }
    let lookup = (scope.to_vec(), name.to_owned());
    if stack.contains(&lookup) {
        return None;
    }
    stack.push(lookup);
    let target = match module.imports.iter().find(|(alias, _)| alias == name) {
        Some((_, path)) => resolve_path(modules, scope, path, stack),
        None => module.globs.iter().find_map(|path| match resolve_path(modules, scope, path, stack)? {
            Target::Module(source) => resolve_name(modules, &source, name, stack),
            Target::Item(_) => None,
        }),
    };
    stack.pop();
    target
}

/// Maps each pair of siblings, of which the first or a descendant of it uses the second, to one such use.
fn collect_edges(modules: &Modules) -> BTreeMap<(Segments, Segments), String> {
    let mut edges = BTreeMap::new();
    for (scope, module) in modules {
        for path in &module.references {
            let target = match resolve_path(modules, scope, path, &mut LookupStack::new()) {
                // A single identifier that has the name of a module is a variable.
                Some(Target::Module(target)) if path.len() > 1 => target,
                Some(Target::Item(target)) => target,
                _ => continue,
            };
            // There is no such depth between a module and its ancestor.
            if let Some(depth) = scope.iter().zip(&target).position(|(from, to)| from != to) {
                let siblings = (scope[..=depth].to_vec(), target[..=depth].to_vec());
                edges.entry(siblings).or_insert_with(|| format!("{} uses {}", scope.join("::"), path.join("::")));
            }
        }
    }
    edges
}

/// Returns one line, `a -> b (a uses PATH)`, for each edge between siblings that is part of a cycle.
pub(crate) fn find_cycle_edges(modules: &Modules) -> Vec<String> {
    let edges = collect_edges(modules);
    let is_reachable = |start: &Segments, goal: &Segments| {
        let (mut visited, mut pending) = (BTreeSet::new(), vec![start]);
        while let Some(module) = pending.pop() {
            pending.extend(edges.keys().filter(|(from, to)| from == module && visited.insert(to)).map(|(_, to)| to));
        }
        visited.contains(goal)
    };
    let cycle_edges = edges.iter().filter(|((from, to), _)| is_reachable(to, from));
    cycle_edges.map(|((from, to), example)| format!("{} -> {} ({example})", from.join("::"), to.join("::"))).collect()
}
