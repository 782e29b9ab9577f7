//! Hashes cells to ids. Saved models depend on the exact hash values.

use embersync::IdHasher;

/// Keeps the sign, the exponent and the top three mantissa bits of an `f32`: eight buckets per power of two.
const BUCKET_SHIFT: u32 = 20;

/// Hashes the cells of one field.
#[derive(Clone, Copy, Debug)]
pub(super) struct FieldHasher(IdHasher);

impl FieldHasher {
    pub(super) fn new(field_index: u32) -> Self {
        Self(IdHasher::new(field_index))
    }

    /// Returns the id of exactly `token`. The schema normalizes a cell first, according to its version.
    #[inline]
    pub(super) fn hash_token(self, token: &[u8]) -> u64 {
        self.0.hash_bytes(token)
    }

    /// Returns the id of the bucket that contains `value`, in a version-1 schema. Zero has a separate bucket, and
    /// `None` is the empty token.
    #[inline]
    pub(super) fn hash_number(self, value: Option<f32>) -> u64 {
        match value {
            None => self.hash_token(b""),
            Some(0.0) => self.hash_token(b"0"),
            Some(value) => self.hash_token(&(value.to_bits() >> BUCKET_SHIFT).to_le_bytes()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn ids_match_the_xxh3_reference_implementation() {
        assert_eq!(FieldHasher::new(0).hash_token(b"Private"), 0xacad_92d2_ced6_f570);
        assert_eq!(FieldHasher::new(38).hash_token(b""), 0x0a5f_4200_3776_4907);
        assert_eq!(FieldHasher::new(2).hash_number(Some(40.0)), 0xffd6_a67e_73f0_7dda);
    }

    #[test]
    fn short_tokens_do_not_collide_across_fields() {
        let hashers = (0..64).map(FieldHasher::new);
        let ids = hashers.flat_map(|hasher| (0..1000).map(move |n| hasher.hash_token(n.to_string().as_bytes())));
        assert_eq!(ids.collect::<HashSet<_>>().len(), 64_000);
    }

    #[test]
    fn buckets_distinguish_sign_zero_and_missing_values() {
        let hash_number = |value| FieldHasher::new(0).hash_number(value);
        let values = [None, Some(0.0), Some(1e-44), Some(1.0), Some(-1.0), Some(15.0), Some(16.0), Some(1000.0)];
        assert_eq!(values.map(hash_number).iter().collect::<HashSet<_>>().len(), values.len());
        assert_eq!(hash_number(Some(0.0)), hash_number(Some(-0.0)));
        assert_eq!(hash_number(Some(1000.0)), hash_number(Some(1010.0)));
    }
}
