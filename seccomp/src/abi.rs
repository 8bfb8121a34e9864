//! The ways in which programs call a kernel. Each numbers the calls differently.

use syscalls::{aarch64, arm, x86, x86_64};

/// A kind of processor, which runs 64-bit programs and those of its 32-bit forerunner.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Machine {
    X86,
    Arm,
}

pub struct Abi {
    /// Its `AUDIT_ARCH_*` value.
    pub architecture: u32,
    pub calls: Vec<(&'static str, u32)>,
}

const X86_64: u32 = 0xc000_003e;
const I386: u32 = 0x4000_0003;
const AARCH64: u32 = 0xc000_00b7;
const ARM: u32 = 0x4000_0028;

macro_rules! abi {
    ($table:ident, $architecture:ident) => {
        Abi {
            architecture: $architecture,
            // `Sysno::iter` leaves out the last call.
            calls: (0..=$table::Sysno::last() as usize)
                .filter_map($table::Sysno::new)
                .map(|call| (call.name().trim_start_matches("r#"), call.id().unsigned_abs()))
                .collect(),
        }
    };
}

/// Every 32-bit Arm program needs these, and they lie outside the kernel's table.
const ARM_PRIVATE: [(&str, u32); 3] =
    [("breakpoint", 0xf_0001), ("cacheflush", 0xf_0002), ("set_tls", 0xf_0005)];

impl Machine {
    #[cfg(target_arch = "x86_64")]
    pub(crate) const THIS: Self = Self::X86;
    #[cfg(target_arch = "aarch64")]
    pub(crate) const THIS: Self = Self::Arm;

    /// The architecture value of each ABI and its number for `fallocate`. The 64-bit one comes first.
    pub(crate) fn fallocate(self) -> [(u32, u32); 2] {
        match self {
            Self::X86 => [(X86_64, x86_64::Sysno::fallocate as u32), (I386, x86::Sysno::fallocate as u32)],
            Self::Arm => [(AARCH64, aarch64::Sysno::fallocate as u32), (ARM, arm::Sysno::fallocate as u32)],
        }
    }

    /// The 64-bit one comes first.
    pub(crate) fn abis(self) -> [Abi; 2] {
        match self {
            Self::X86 => [abi!(x86_64, X86_64), abi!(x86, I386)],
            Self::Arm => {
                let mut narrow = abi!(arm, ARM);
                narrow.calls.extend(ARM_PRIVATE);
                [abi!(aarch64, AARCH64), narrow]
            }
        }
    }
}

impl Abi {
    pub fn number(&self, name: &str) -> Option<u32> {
        self.calls.iter().find(|call| call.0 == name).map(|call| call.1)
    }
}
