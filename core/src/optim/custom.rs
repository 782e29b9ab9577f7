//! User-defined optimizers: the trait, the signature that identifies one, and a server's registry of them.

#[cfg(feature = "alloc")]
use alloc::{sync::Arc, vec::Vec};
use core::fmt::{self, Write};
use core::num::NonZeroU64;
use core::ops::Deref;

use crate::hash::mix_text;
use crate::{Result, ensure, error};

/// A user-defined optimizer, which updates only the rows that have a gradient.
///
/// Register it with every server, and select it in a table with `Optimizer::Custom(code)`. Servers, caches and
/// checkpoints compare its [`name`](Self::name) and [parameters](Self::write_parameters), and return an error of kind
/// `Mismatch` if they differ.
pub trait CustomOptimizer: Sync {
    /// The number by which tables select this optimizer. It must be unique among the registered optimizers.
    fn code(&self) -> u32;

    /// The name of the update rule. The default is the name of the type, without its path and generic arguments.
    fn name(&self) -> &str {
        let path = core::any::type_name::<Self>();
        let path = path.split(['<']).next().unwrap_or(path);
        path.rsplit([':']).next().unwrap_or(path)
    }

    /// Writes every hyper-parameter that affects [`update`](Self::update) to `output`, for example with
    /// `write!(output, "decay={}", self.decay)`. The default writes nothing, which suits a rule without any.
    fn write_parameters(&self, _output: &mut dyn Write) -> fmt::Result {
        Ok(())
    }

    /// The number of floats of optimizer state in a row of `dim` weights.
    fn state_len(&self, dim: usize) -> usize;

    /// Initialises the `state` of a new row. It is all zeros on entry.
    fn init_state(&self, _state: &mut [f32]) {}

    /// Applies the reduced `gradient` to the `weights` and `state` of one row. `step` counts from 1.
    fn update(&self, step: u64, lr: f32, weights: &mut [f32], state: &mut [f32], gradient: &[f32]);
}

/// The name and parameters of a [`CustomOptimizer`], in the form `Name(parameters)`.
///
/// It holds a hash of the whole text, which equality compares, and the first [`MAX_TEXT_BYTES`](Self::MAX_TEXT_BYTES)
/// of the text for error messages.
#[derive(Clone, Copy)]
pub struct OptimizerSignature {
    hash: NonZeroU64,
    text_len: u8,
    text: [u8; Self::MAX_TEXT_BYTES],
}

impl OptimizerSignature {
    /// The length at which the text is truncated.
    pub const MAX_TEXT_BYTES: usize = 87;

    /// Computes the signature of `optimizer`. Fails if its `write_parameters` does.
    pub fn new(optimizer: &dyn CustomOptimizer) -> Result<Self> {
        let mut writer = SignatureWriter::new();
        let result = (|| {
            writer.write_str(optimizer.name())?;
            writer.write_str("(")?;
            optimizer.write_parameters(&mut writer)?;
            writer.write_str(")")
        })();
        ensure!(
            result.is_ok(),
            Invalid("write_parameters of a custom optimizer failed"),
            "write_parameters of custom optimizer {} failed",
            optimizer.code()
        );
        Ok(writer.signature)
    }

    /// Rebuilds a signature from its [`hash`](Self::hash) and [`text`](Self::text), which may be empty. Returns `None`
    /// if `hash` is 0, which encodes the absence of a signature.
    pub fn from_parts(hash: u64, text: &str) -> Option<Self> {
        let (hash, mut writer) = (NonZeroU64::new(hash)?, SignatureWriter::new());
        writer.write_str(text).ok()?;
        Some(Self { hash, ..writer.signature })
    }

    /// The hash of the untruncated text. It is never 0, and it is part of the stored formats.
    pub fn hash(&self) -> u64 {
        self.hash.get()
    }

    /// The text, which may be truncated. It is empty if only the hash was stored.
    pub fn text(&self) -> &str {
        str::from_utf8(&self.text[..self.text_len.into()]).unwrap_or_default()
    }

    /// Returns an error of kind `Mismatch` if both `signatures` are known and differ. `sources` says where each of
    /// them comes from, such as "the checkpoint".
    pub fn check_equal(table_name: &str, signatures: [Option<Self>; 2], sources: [&dyn fmt::Display; 2]) -> Result<()> {
        let ([Some(first), Some(second)], [first_source, second_source]) = (signatures, sources) else { return Ok(()) };
        ensure!(
            first == second,
            Mismatch("the custom optimizers differ"),
            "table {table_name}: {first_source} has custom optimizer {first}, but {second_source} has {second}"
        );
        Ok(())
    }
}

impl PartialEq for OptimizerSignature {
    fn eq(&self, other: &Self) -> bool {
        self.hash == other.hash
    }
}

impl Eq for OptimizerSignature {}

impl fmt::Display for OptimizerSignature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#{:016x}", self.text(), self.hash)
    }
}

impl fmt::Debug for OptimizerSignature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Hashes all text that is written to it, and keeps the prefix that fits in a signature.
struct SignatureWriter {
    signature: OptimizerSignature,
    is_truncated: bool,
}

impl SignatureWriter {
    fn new() -> Self {
        Self { signature: OptimizerSignature { hash: NonZeroU64::MIN, text_len: 0, text: [0; _] }, is_truncated: false }
    }
}

impl Write for SignatureWriter {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let signature = &mut self.signature;
        // Hashing by character makes the result independent of how the formatter splits the text.
        for character in text.chars() {
            let utf8 = &mut [0; 4];
            let encoded = &*character.encode_utf8(utf8);
            signature.hash = NonZeroU64::new(mix_text(signature.hash.get(), encoded)).unwrap_or(NonZeroU64::MIN);
            match signature.text[signature.text_len.into()..].get_mut(..encoded.len()) {
                Some(destination) if !self.is_truncated => {
                    destination.copy_from_slice(encoded.as_bytes());
                    signature.text_len += encoded.len() as u8;
                }
                _ => self.is_truncated = true,
            }
        }
        Ok(())
    }
}

/// A borrowed or reference-counted custom optimizer.
#[derive(Clone)]
pub(crate) enum CustomOptimizerRef<'m> {
    Borrowed(&'m dyn CustomOptimizer),
    #[cfg(feature = "alloc")]
    Shared(Arc<dyn CustomOptimizer + Send>),
}

impl<'m> Deref for CustomOptimizerRef<'m> {
    type Target = dyn CustomOptimizer + 'm;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Borrowed(optimizer) => *optimizer,
            #[cfg(feature = "alloc")]
            Self::Shared(optimizer) => &**optimizer,
        }
    }
}

/// Custom optimizers with distinct codes.
pub(crate) struct OptimizerRegistry<'m> {
    borrowed: &'m [&'m dyn CustomOptimizer],
    #[cfg(feature = "alloc")]
    shared: Vec<Arc<dyn CustomOptimizer + Send>>,
}

impl<'m> OptimizerRegistry<'m> {
    /// A registry of the `borrowed` optimizers. Fails if two of them have the same code.
    #[inline]
    pub(crate) fn new(borrowed: &'m [&'m dyn CustomOptimizer]) -> Result<Self> {
        let mut registry = Self {
            borrowed: &[],
            #[cfg(feature = "alloc")]
            shared: Vec::new(),
        };
        for (index, optimizer) in borrowed.iter().enumerate() {
            registry.check_code_is_unused(*optimizer)?;
            registry.borrowed = &borrowed[..=index];
        }
        Ok(registry)
    }

    /// Adds `optimizer`. Fails if its code is in use.
    #[cfg(feature = "alloc")]
    pub(crate) fn add(&mut self, optimizer: Arc<dyn CustomOptimizer + Send>) -> Result<()> {
        self.check_code_is_unused(&*optimizer)?;
        self.shared.push(optimizer);
        Ok(())
    }

    fn check_code_is_unused(&self, optimizer: &dyn CustomOptimizer) -> Result<()> {
        let code = optimizer.code();
        let Some(registered) = self.find(code) else { return Ok(()) };
        Err(error!(
            Invalid("two custom optimizers have the same code"),
            "custom optimizers {} and {} both have code {code}",
            registered.name(),
            optimizer.name()
        ))
    }

    /// The optimizer that has `code`. Fails if none is registered.
    pub(crate) fn get(&self, code: u32) -> Result<CustomOptimizerRef<'m>> {
        self.find(code)
            .ok_or_else(|| error!(Invalid("no such custom optimizer"), "no custom optimizer {code} is registered"))
    }

    fn find(&self, code: u32) -> Option<CustomOptimizerRef<'m>> {
        #[cfg(feature = "alloc")]
        if let Some(optimizer) = self.shared.iter().find(|optimizer| optimizer.code() == code) {
            return Some(CustomOptimizerRef::Shared(Arc::clone(optimizer)));
        }
        self.borrowed.iter().copied().find(|optimizer| optimizer.code() == code).map(CustomOptimizerRef::Borrowed)
    }
}
