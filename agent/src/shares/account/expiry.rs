//! Reads an account's date of expiry from the shadow database, which only root may do.

#![allow(unsafe_code, reason = "no safe binding has getspnam_r")]

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::time::{SystemTime, UNIX_EPOCH};

use nix::errno::Errno;

/// Room for the texts of one entry, which are a name and a hash.
const ENTRY_BYTES: usize = 16 << 10;

/// Whether the account has expired, as after `chage --expiredate`. One with no entry has not.
pub fn has_passed(login: &CStr) -> Result<bool, Errno> {
    let (mut entry, mut texts) = (MaybeUninit::<libc::spwd>::uninit(), vec![0; ENTRY_BYTES]);
    let mut found = std::ptr::null_mut();
    // SAFETY: every pointer is valid for the call, and `found` is then null or points to `entry`.
    let (code, day) = unsafe {
        let code = libc::getspnam_r(
            login.as_ptr(),
            entry.as_mut_ptr(),
            texts.as_mut_ptr(),
            texts.len(),
            &mut found,
        );
        (code, found.as_ref().map(|entry| entry.sp_expire))
    };
    let today = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() / 86_400;
    match (day, Errno::from_raw(code)) {
        // An account with no such date has -1.
        (Some(day), _) => Ok(u64::try_from(day).is_ok_and(|day| day <= today)),
        (
            None,
            errno @ (Errno::ERANGE | Errno::EIO | Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM),
        ) => Err(errno),
        (None, _) => Ok(false),
    }
}
