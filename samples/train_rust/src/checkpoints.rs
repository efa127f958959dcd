//! A safe wrapper. It owns the trainer, so that the callbacks' pointer to it stays valid.

use std::ffi::{c_void, CStr, CString};
use std::mem::size_of;
use std::ptr::{null, null_mut};

use crate::ffi;
use crate::trainer::Trainer;

pub struct Checkpoints {
    handle: *mut ffi::Checkpointer,
    trainer: *mut Trainer,
}

impl Checkpoints {
    pub fn new(settings: &str, trainer: Trainer) -> Result<Self, String> {
        let settings = CString::new(settings).map_err(|error| error.to_string())?;
        let mut this = Self { handle: null_mut(), trainer: Box::into_raw(Box::new(trainer)) };
        unsafe { check(ffi::stepkeep_create(null(), settings.as_ptr(), &mut this.handle))? };
        this.track(c"model", capture_model)?;
        this.track(c"optimizer", capture_optimizer)?;
        this.track(c"rng", capture_generator)?;
        Ok(this)
    }

    pub fn trainer(&mut self) -> &mut Trainer {
        unsafe { &mut *self.trainer }
    }

    /// Resumes, and returns the step that the trainer is at.
    pub fn on_train_begin(&mut self) -> Result<i64, String> {
        let mut start =
            ffi::Start { struct_size: size_of::<ffi::Start>(), ..unsafe { std::mem::zeroed() } };
        unsafe { check(ffi::stepkeep_on_train_begin(self.handle, &mut start))? };
        Ok(start.step)
    }

    /// Returns whether to stop.
    pub fn on_step_end(&mut self, step: i64) -> Result<bool, String> {
        let mut stop = false;
        unsafe { check(ffi::stepkeep_on_step_end(self.handle, step, &mut stop))? };
        Ok(stop)
    }

    pub fn on_train_end(&mut self) -> Result<(), String> {
        unsafe { check(ffi::stepkeep_on_train_end(self.handle)) }
    }

    fn track(&mut self, name: &CStr, capture: ffi::Capture) -> Result<(), String> {
        let item = ffi::Item {
            struct_size: size_of::<ffi::Item>(),
            user: self.trainer.cast(),
            capture,
            check: None,
            apply: None,
            contract: null(),
            sharing: 0,
        };
        unsafe { check(ffi::stepkeep_track(self.handle, name.as_ptr(), &item)) }
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        unsafe {
            ffi::stepkeep_destroy(self.handle);
            drop(Box::from_raw(self.trainer));
        }
    }
}

unsafe fn check(error: *mut ffi::Error) -> Result<(), String> {
    if error.is_null() {
        return Ok(());
    }
    let message = CStr::from_ptr(ffi::stepkeep_error_message(error)).to_string_lossy().into_owned();
    ffi::stepkeep_error_destroy(error);
    Err(message)
}

/// Describes all of `*values` as a tensor with one dimension.
unsafe fn add<T, const N: usize>(
    state: *mut ffi::State,
    name: &CStr,
    values: *mut [T; N],
    dtype: ffi::DataType,
    role: i32,
) -> *mut ffi::Error {
    let shape = [N as i64];
    let tensor = ffi::Tensor {
        struct_size: size_of::<ffi::Tensor>(),
        name: name.as_ptr(),
        view: ffi::View {
            data: values.cast(),
            device: ffi::CPU,
            ndim: 1,
            dtype,
            shape: shape.as_ptr(),
            strides: null(),
            byte_offset: 0,
        },
        role,
        ..std::mem::zeroed()
    };
    ffi::stepkeep_state_add(state, &tensor)
}

unsafe extern "C" fn capture_model(user: *mut c_void, state: *mut ffi::State) -> *mut ffi::Error {
    let weights = &raw mut (*user.cast::<Trainer>()).weights;
    add(state, c"weights", weights, ffi::F32, ffi::ROLE_PARAMETER)
}

unsafe extern "C" fn capture_optimizer(
    user: *mut c_void,
    state: *mut ffi::State,
) -> *mut ffi::Error {
    let trainer = user.cast::<Trainer>();
    let role = ffi::ROLE_OPTIMIZER_STATE;
    let error = add(state, c"weights.exp_avg", &raw mut (*trainer).mean, ffi::F32, role);
    if !error.is_null() {
        return error;
    }
    add(state, c"weights.exp_avg_sq", &raw mut (*trainer).variance, ffi::F32, role)
}

unsafe extern "C" fn capture_generator(
    user: *mut c_void,
    state: *mut ffi::State,
) -> *mut ffi::Error {
    let generator = &raw mut (*user.cast::<Trainer>()).generator;
    add(state, c"state", generator, ffi::U64, ffi::ROLE_OTHER)
}
