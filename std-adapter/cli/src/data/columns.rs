//! The options that select columns, and their resolution to column indexes.

use clap::Args;
use embersync::{Result, ensure, error};
use serde::{Deserialize, Serialize};

use super::cells::{normalize_name, quote_cell};

/// The column options of `train`. A column is specified by header name or by 1-based number.
#[derive(Args, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[command(next_help_heading = "Columns (a header name or a 1-based number; lists are like 2-14,20)")]
pub(crate) struct ColumnOptions {
    /// The column to predict [default: 1; for mf, the rating column of the header, or 3]
    #[arg(long, value_name = "COL")]
    pub(crate) label: Option<String>,
    /// A label value of the positive class; not required for 0/1, -1/+1, true/false or yes/no
    #[arg(long, value_name = "VALUE", allow_negative_numbers = true)]
    pub(crate) positive: Vec<String>,
    /// Treat the first row as a header
    #[arg(long)]
    pub(crate) header: bool,
    /// Columns to exclude
    #[arg(long, value_name = "COLS", value_delimiter = ',')]
    pub(crate) ignore: Vec<String>,
    /// Columns of numbers [default: inferred]
    #[arg(long, value_name = "COLS", value_delimiter = ',')]
    pub(crate) numeric: Vec<String>,
    /// Columns in which each cell is one token [default: inferred]
    #[arg(long, value_name = "COLS", value_delimiter = ',')]
    pub(crate) categorical: Vec<String>,
    /// Columns in which each cell is a list of tokens, like a|b|c [default: inferred]
    #[arg(long, value_name = "COLS", value_delimiter = ',')]
    pub(crate) multi_valued: Vec<String>,
    /// The user column, for mf [default: from the header, or 1]
    #[arg(long, value_name = "COL")]
    pub(crate) user: Option<String>,
    /// The item column, for mf [default: from the header, or 2]
    #[arg(long, value_name = "COL")]
    pub(crate) item: Option<String>,
    /// For mf, ignore the ratings and rank the items that each user has [default: if there are no ratings]
    #[arg(long)]
    pub(crate) implicit: bool,
}

impl ColumnOptions {
    /// Iterates over the column names, numbers and ranges in all options.
    pub(super) fn iter_selectors(&self) -> impl Iterator<Item = &str> {
        let single_columns = [&self.label, &self.user, &self.item].into_iter().flatten();
        let lists = [&self.ignore, &self.numeric, &self.categorical, &self.multi_valued].into_iter().flatten();
        single_columns.chain(lists).map(String::as_str)
    }

    /// Returns the normalized names of the columns that are selected by name.
    pub(super) fn collect_names(&self) -> Vec<String> {
        self.iter_selectors().filter(|selector| parse_range(selector).is_none()).map(normalize_name).collect()
    }
}

/// Parses a `selector` like `7` or `2-14` into its first and last column number.
pub(super) fn parse_range(selector: &str) -> Option<(usize, usize)> {
    let (first, last) = selector.split_once('-').unwrap_or((selector, selector));
    Some((first.trim().parse().ok()?, last.trim().parse().ok()?))
}

/// Resolves column selectors against the columns of one file.
pub(super) struct ColumnResolver<'a> {
    pub(super) column_count: usize,
    /// The normalized header, if the file has one.
    pub(super) names: Option<&'a [String]>,
}

impl ColumnResolver<'_> {
    /// Returns the 0-based indexes of the columns in `selectors`. Errors name the flag `option`.
    pub(super) fn resolve_list(&self, option: &str, selectors: &[String]) -> Result<Vec<usize>> {
        let mut indexes = Vec::new();
        for selector in selectors {
            let resolve_name = || self.find_column_number(option, selector).map(|number| (number, number));
            let (first, last) = parse_range(selector).map_or_else(resolve_name, Ok)?;
            ensure!(
                1 <= first && first <= last && last <= self.column_count,
                Invalid,
                "{option} {}: column numbers must be in the range 1 to {}",
                selector.trim(),
                self.column_count
            );
            indexes.extend(first - 1..last);
        }
        Ok(indexes)
    }

    /// Returns the 0-based index of the column `selector`, or of the 1-based `default_number` if it is `None`.
    pub(super) fn resolve_column(&self, option: &str, selector: Option<&str>, default_number: usize) -> Result<usize> {
        let selector = selector.map_or_else(|| default_number.to_string(), String::from);
        match self.resolve_list(option, std::slice::from_ref(&selector))?[..] {
            [index] => Ok(index),
            _ => Err(error!(Invalid, "{option} requires one column, got {}", selector.trim())),
        }
    }

    fn find_column_number(&self, option: &str, name: &str) -> Result<usize> {
        let (names, normalized_name) = (self.names.unwrap_or_default(), normalize_name(name));
        let mut matches = (1..).zip(names).filter(|(_, name)| **name == normalized_name);
        let name = quote_cell(name);
        match (matches.next(), matches.next()) {
            (Some((number, _)), None) => Ok(number),
            (Some((first, _)), Some((second, _))) => Err(error!(
                Invalid,
                "{option}: columns {first} and {second} are both named {name}; use a column number"
            )),
            _ => Err(error!(Invalid, "{option}: no column is named {name}; the header has {}", format_names(names))),
        }
    }
}

/// Formats the 0-based index `column` for a message, as its 1-based number and its name in the header `names`.
pub(super) fn describe_column(names: Option<&[String]>, column: usize) -> String {
    let name = names.and_then(|names| names.get(column));
    format!("column {}{}", column + 1, name.map_or_default(|name| format!(" ({})", quote_cell(name))))
}

/// Formats the column `names` for a message, and truncates a long list.
pub(super) fn format_names(names: &[String]) -> String {
    const MAX_NAMES: usize = 50;
    let list = names.iter().take(MAX_NAMES).map(quote_cell).collect::<Vec<_>>().join(", ");
    if names.len() > MAX_NAMES { format!("{list} and {} more", names.len() - MAX_NAMES) } else { list }
}
