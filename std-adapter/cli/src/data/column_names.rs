//! What a normalized header name indicates about its column.

const USER_STEMS: &str = "user u customer cust member reviewer visitor client account shopper buyer reader listener \
    viewer player student subscriber guest person";
const ITEM_STEMS: &str = "item i movie film product prod book isbn asin parentasin sku stock song track artist album \
    game anime article video business restaurant hotel course recipe joke app";
const RATING_STEMS: &str = "rating ratings star stars score overall grade rate";
const ID_SUFFIXES: &str = "id ids idx index key no num number code";
const TIME_WORDS: &str = "ts time timestamp date datetime year month week day hour at created updated";

/// The columns that `mf` reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    User,
    Item,
    Rating,
}

impl Role {
    pub(super) const ALL: [Self; 3] = [Self::User, Self::Item, Self::Rating];

    pub(super) fn name(self) -> &'static str {
        ["user", "item", "rating"][self as usize]
    }

    pub(super) fn flag(self) -> &'static str {
        ["--user", "--item", "--label"][self as usize]
    }

    /// Returns how well the column `name` matches this role, where 0 is best, or `None` if it does not match.
    pub(super) fn match_name(self, name: &str) -> Option<u8> {
        let name = String::from_iter(split_words(name));
        let stems = [USER_STEMS, ITEM_STEMS, RATING_STEMS][self as usize].split(' ');
        let match_stem = |(index, stem): (usize, &str)| {
            let is_generic = index == 0;
            match (self, name.strip_prefix(stem)) {
                (Self::Rating, Some("")) => Some(u8::from(!is_generic)),
                (Self::Rating, _) if stem.len() > 4 && name.contains(stem) && !is_id_like(&name) && !is_time(&name) => {
                    Some(2)
                }
                (Self::Rating, _) | (_, None) => None,
                (_, Some(suffix)) if contains_word(ID_SUFFIXES, suffix) => Some(u8::from(!is_generic)),
                (_, Some("")) => Some(if is_generic { 0 } else { 2 }),
                (_, Some("name" | "title")) => Some(3),
                _ => None,
            }
        };
        stems.enumerate().filter_map(match_stem).min()
    }
}

/// Returns whether `name` is that of an id, like `id`, `site_id` or `userid`, but not `paid`.
pub(super) fn is_id(name: &str) -> bool {
    split_words(name).next_back() == Some("id")
        || (name.ends_with("id") && [Role::User, Role::Item].iter().any(|role| role.match_name(name).is_some()))
}

/// Returns whether `name` may be that of an id. Normalization removes the word boundary in `orderId`.
pub(super) fn is_id_like(name: &str) -> bool {
    name.ends_with("id") || split_words(name).next_back().is_some_and(|word| contains_word(ID_SUFFIXES, word))
}

/// Returns whether `name` is that of a date or a time.
pub(super) fn is_time(name: &str) -> bool {
    split_words(name).any(|word| contains_word(TIME_WORDS, word))
        || ["time", "timestamp", "date"].iter().any(|suffix| name.ends_with(suffix))
}

fn split_words(name: &str) -> impl DoubleEndedIterator<Item = &str> {
    name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

fn contains_word(list: &str, word: &str) -> bool {
    list.split(' ').any(|entry| entry == word)
}
