//! The hash from text to ids. Saved models depend on its exact values, so it never changes.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// Hashes the tokens of one field to ids, as `embersync train` hashes the cells of a column.
///
/// Equal tokens of different fields have unrelated ids, so the fields can share a hashed table.
#[derive(Clone, Copy, Debug)]
pub struct IdHasher {
    seed: u64,
}

impl IdHasher {
    /// Creates the hasher of the field with the 0-based index `field`.
    pub fn new(field: u32) -> Self {
        // XXH3 only XORs a short input with the seed, so consecutive seeds would make ids collide across fields.
        Self { seed: xxh3_64(&field.to_le_bytes()) }
    }

    /// Returns the id of `token`, without its outer ASCII whitespace and after [`Self::strip_zero_fraction`].
    #[inline]
    pub fn hash_token(self, token: &[u8]) -> u64 {
        self.hash_bytes(Self::strip_zero_fraction(token.trim_ascii()))
    }

    /// Returns the id of exactly `bytes`: their 64-bit XXH3, seeded with the XXH3 of the field's 4 little-endian bytes.
    #[inline]
    pub fn hash_bytes(self, bytes: &[u8]) -> u64 {
        xxh3_64_with_seed(bytes, self.seed)
    }

    /// Removes the point and the zeros from an integer like `7.0` or `-7.00`, as a data frame writes a column of
    /// integers with missing values. Any other `token` is unchanged.
    #[inline]
    pub fn strip_zero_fraction(token: &[u8]) -> &[u8] {
        // This test is false for most tokens, and so is predicted well.
        if !matches!(token.last_chunk::<2>(), Some(b".0" | b"00")) {
            return token;
        }
        let zero_count = token.iter().rev().take_while(|&&byte| byte == b'0').count();
        match &token[..token.len() - zero_count] {
            [integer @ .., b'.'] => {
                let digits = integer.trim_prefix(b"-");
                if !digits.is_empty() && digits.iter().all(u8::is_ascii_digit) { integer } else { token }
            }
            _ => token,
        }
    }
}

/// Returns the id of each of `tokens` in the field with the 0-based index `field`. See [`IdHasher::hash_token`].
///
/// ```
/// let ids = embersync::hash_ids(["Private", "7", "7.0", "007"], 0);
/// assert_eq!(ids[0], 0xacad_92d2_ced6_f570);
/// assert!(ids[1] == ids[2] && ids[1] != ids[3]);
/// ```
pub fn hash_ids(tokens: impl IntoIterator<Item = impl AsRef<[u8]>>, field: u32) -> Vec<u64> {
    let hasher = IdHasher::new(field);
    tokens.into_iter().map(|token| hasher.hash_token(token.as_ref())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_zero_fraction_of_an_integer_is_stripped() {
        assert_eq!(hash_ids(["7.0", " 70.00\t", "-7.0", "007.0"], 3), hash_ids(["7", "70", "-7", "007"], 3));
        for token in ["v1.0", "7.", "7.50", ".0", "-.0", "1.2.0", "100", "00", "7.100", "0", ""] {
            assert_eq!(IdHasher::strip_zero_fraction(token.as_bytes()), token.as_bytes());
        }
    }
}
