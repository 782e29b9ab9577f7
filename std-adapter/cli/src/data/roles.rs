//! Selects the user, item and rating columns of `mf`: from the options, the header and the cells, in that order.

use std::collections::BTreeSet;

use embersync::{Error, Result, ensure, error};

use super::cells::parse_number;
use super::column_names::{Role, is_id_like, is_time};
use super::columns::{ColumnOptions, ColumnResolver, describe_column};
use super::label::LabelEncoding;
use super::number::{is_missing_value, parse_quantity};
use super::sample::{Line, Sample};

/// Numbers of this magnitude, like 20240131 or 1706775456, are timestamps or ids.
const MIN_TIMESTAMP: f64 = 1e7;
/// The minimum number of rows for detecting a column of unique values. Fewer can be unique by chance.
const MIN_UNIQUE_ROWS: usize = 100;

/// The 0-based indexes of the columns that `mf` reads.
pub(super) struct RoleColumns {
    pub(super) user: usize,
    pub(super) item: usize,
    /// `None` for implicit feedback.
    pub(super) rating: Option<usize>,
}

/// Returns whether the first line of `sample` is a header, in a file that may have no rating.
pub(super) fn starts_with_header(sample: &Sample, assumed_label: usize) -> bool {
    if sample.has_declared_header {
        return true;
    }
    let (first_line, rows) = (&sample.lines[0], &sample.lines[1..]);
    let is_role_name = |(column, name): (usize, &String)| {
        Role::ALL.iter().any(|role| role.match_name(name).is_some())
            && rows.iter().filter(|line| line.cells.get(column) == Some(&first_line.cells[column])).count() * 100
                <= rows.len()
    };
    if first_line.cells.iter().all(|cell| parse_number(cell).is_none())
        && first_line.to_names().iter().enumerate().filter(|&entry| is_role_name(entry)).count() >= 2
    {
        return true;
    }
    // A first row of ids like `u1` and a date also has no numbers.
    let label_column = assumed_label.min(sample.column_count - 1);
    let has_numbers =
        rows.iter().any(|line| line.cells.get(label_column).and_then(|cell| parse_number(cell)).is_some());
    (has_numbers || !first_line.cells.iter().skip(1).flatten().any(u8::is_ascii_digit))
        && sample.starts_with_header(label_column, &LabelEncoding::Ratings)
}

/// Assigns roles to the columns of one file.
pub(super) struct RoleResolver<'a> {
    /// The header, unless the file has none or its names are all numbers.
    names: Option<&'a [String]>,
    rows: &'a [Line],
    has_index_column: bool,
    /// The columns that are neither ignored nor assigned.
    free_columns: Vec<usize>,
    /// Indexed by [`Role`].
    assigned: [Option<usize>; 3],
    is_implicit: bool,
}

impl<'a> RoleResolver<'a> {
    /// Assigns the columns that `options` select.
    pub(super) fn new(sample: &'a Sample, resolver: &ColumnResolver<'a>, options: &ColumnOptions) -> Result<Self> {
        ensure!(
            !options.implicit || options.label.is_none(),
            Invalid,
            "--implicit reads no rating, so --label does not apply"
        );
        let (has_header, ignored) = (resolver.names.is_some(), resolver.resolve_list("--ignore", &options.ignore)?);
        let mut roles = Self {
            names: resolver
                .names
                .filter(|names| names.iter().any(|name| !name.is_empty() && name.parse::<u32>().is_err())),
            rows: &sample.lines[has_header.into()..],
            has_index_column: sample.column_count > 2 && sample.has_index_column(has_header),
            free_columns: (0..sample.column_count).filter(|column| !ignored.contains(column)).collect(),
            assigned: [None; 3],
            is_implicit: options.implicit,
        };
        for (role, selector) in Role::ALL.into_iter().zip([&options.user, &options.item, &options.label]) {
            if selector.is_some() {
                roles.assign_column(role, resolver.resolve_column(role.flag(), selector.as_deref(), 1)?)?;
            }
        }
        Ok(roles)
    }

    /// Assigns the remaining roles by position: the user, item and rating are the first three columns.
    pub(super) fn resolve_by_position(mut self) -> Result<RoleColumns> {
        let user = self.assign_default(Role::User)?;
        let item = self.assign_default(Role::Item)?;
        Ok(RoleColumns { user, item, rating: Some(self.assign_default(Role::Rating)?) })
    }

    /// Assigns the remaining roles by the header and the cells.
    pub(super) fn resolve(mut self) -> Result<RoleColumns> {
        if let Some(names) = self.names {
            Role::ALL.into_iter().try_for_each(|role| self.assign_by_name(role, names))?;
            self.assign_unnamed_ids(names)?;
        } else if self.assigned[Role::User as usize].is_none() {
            let has_row_id = self.has_index_column || (self.is_unique(0) && self.may_be_rating(3));
            ensure!(
                !has_row_id || self.free_columns.len() + self.assigned.iter().flatten().count() <= 3,
                Invalid,
                "the first column appears to be a row index; specify the columns with --user, --item and --label"
            );
        }
        let user = self.assign_default(Role::User)?;
        let item = self.assign_default(Role::Item)?;
        if !self.needs_column(Role::Rating) {
            return Ok(RoleColumns { user, item, rating: self.assigned[Role::Rating as usize] });
        }
        let candidates = Vec::from_iter(self.free_columns.iter().copied().filter(|&column| self.may_be_rating(column)));
        let rating = match candidates[..] {
            [] => None,
            [column] => Some(column),
            _ if self.names.is_none() && candidates.contains(&2) => Some(2),
            _ => return Err(self.make_ambiguity_error(Role::Rating, &candidates)),
        };
        Ok(RoleColumns { user, item, rating })
    }

    fn needs_column(&self, role: Role) -> bool {
        self.assigned[role as usize].is_none() && !(role == Role::Rating && self.is_implicit)
    }

    fn assign_column(&mut self, role: Role, column: usize) -> Result<usize> {
        ensure!(
            self.free_columns.contains(&column),
            Invalid,
            "--user, --item and --label must be distinct columns that are not ignored, and {} is column {}",
            role.flag(),
            column + 1
        );
        self.free_columns.retain(|&other| other != column);
        Ok(*self.assigned[role as usize].insert(column))
    }

    /// Returns the column of `role`, after assigning it the default position if it has none.
    fn assign_default(&mut self, role: Role) -> Result<usize> {
        self.assigned[role as usize].map_or_else(|| self.assign_column(role, role as usize), Ok)
    }

    fn assign_by_name(&mut self, role: Role, names: &[String]) -> Result<()> {
        // A name like `rating_ts` matches the rating.
        let match_column = |column: &usize| {
            role.match_name(&names[*column]).filter(|_| role != Role::Rating || !self.is_timestamp(*column, names))
        };
        let best_match = self.free_columns.iter().filter_map(match_column).min();
        if best_match.is_none() || !self.needs_column(role) {
            return Ok(());
        }
        match Vec::from_iter(self.free_columns.iter().copied().filter(|column| match_column(column) == best_match))[..]
        {
            [column] => self.assign_column(role, column).map(drop),
            ref candidates => Err(self.make_ambiguity_error(role, candidates)),
        }
    }

    /// Assigns the user and the item, if their names are unknown, to the only candidate columns, in order.
    fn assign_unnamed_ids(&mut self, names: &[String]) -> Result<()> {
        let roles = Vec::from_iter([Role::User, Role::Item].into_iter().filter(|&role| self.needs_column(role)));
        let Some(&first_role) = roles.first() else { return Ok(()) };
        let mut candidates = self.free_columns.clone();
        let mut exclude_columns = |is_excluded: &dyn Fn(&[usize], usize) -> bool| {
            let remaining =
                Vec::from_iter(candidates.iter().copied().filter(|&column| !is_excluded(&candidates, column)));
            if remaining.len() >= roles.len() {
                candidates = remaining;
            }
        };
        exclude_columns(&|_, column| is_time(&names[column]) || self.iter_cells(column).next().is_none());
        exclude_columns(&|_, column| column == 0 && self.has_index_column);
        exclude_columns(&|columns, column| {
            self.needs_column(Role::Rating) && columns.last() == Some(&column) && self.may_be_rating(column)
        });
        exclude_columns(&|_, column| self.is_unique(column));
        if candidates.len() != roles.len() || candidates.iter().any(|&column| self.is_unique(column)) {
            return Err(self.make_ambiguity_error(first_role, &self.free_columns));
        }
        roles.into_iter().zip(candidates).try_for_each(|(role, column)| self.assign_column(role, column).map(drop))
    }

    /// Iterates over the sampled cells of `column` that are not missing.
    fn iter_cells(&self, column: usize) -> impl Iterator<Item = &[u8]> {
        self.rows
            .iter()
            .filter_map(move |line| line.cells.get(column))
            .map(Vec::as_slice)
            .filter(|cell| !is_missing_value(cell))
    }

    fn is_unique(&self, column: usize) -> bool {
        self.rows.len() >= MIN_UNIQUE_ROWS && BTreeSet::from_iter(self.iter_cells(column)).len() == self.rows.len()
    }

    /// Returns whether `column` holds times, by the last word of its name in `names` or by the magnitude of all its cells.
    fn is_timestamp(&self, column: usize, names: &[String]) -> bool {
        let is_timestamp_cell = |cell: &[u8]| parse_quantity(cell).is_some_and(|number| number >= MIN_TIMESTAMP);
        let last_word = names[column].rsplit(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
        is_time(last_word)
            || (self.iter_cells(column).next().is_some() && self.iter_cells(column).all(is_timestamp_cell))
    }

    /// Returns whether `column` has mostly numbers, which are neither timestamps nor ids.
    fn may_be_rating(&self, column: usize) -> bool {
        let name = self.names.and_then(|names| names.get(column));
        // A decimal comma counts as a number, so that it causes an error instead of implicit feedback.
        let parse_cell = |cell: &[u8]| parse_quantity(String::from_utf8_lossy(cell).replace(',', ".").as_bytes());
        let numbers = Vec::from_iter(self.iter_cells(column).filter_map(parse_cell));
        let timestamp_count = numbers.iter().filter(|number| number.abs() >= MIN_TIMESTAMP).count();
        let is_id = numbers.iter().all(|number| number.fract() == 0.0) && self.is_unique(column);
        (numbers.len() - timestamp_count) * 2 > self.iter_cells(column).count()
            && !is_id
            && !name.is_some_and(|name| is_time(name) || is_id_like(name))
    }

    fn make_ambiguity_error(&self, role: Role, candidates: &[usize]) -> Error {
        const MAX_CANDIDATES: usize = 20;
        let list =
            Vec::from_iter(candidates.iter().take(MAX_CANDIDATES).map(|&column| describe_column(self.names, column)));
        let alternative = if role == Role::Rating { ", or pass --implicit" } else { "" };
        match list.is_empty() {
            true => error!(Invalid, "no column remains for the {}", role.name()),
            false => error!(
                Invalid,
                "the {} may be {}; select it with {}{alternative}",
                role.name(),
                list.join(" or "),
                role.flag()
            ),
        }
    }
}
