#pragma once

#include <mutex>
#include <utility>

namespace stepkeep {

/// A value that threads share. The only way to it holds its lock.
template <class Value>
class Locked {
 public:
  /// Holds the lock for as long as it lives.
  template <class Target>
  class Guard {
   public:
    Guard(std::mutex& mutex, Target& value) : lock_(mutex), value_(value) {}

    Target& operator*() const { return value_; }
    Target* operator->() const { return &value_; }

   private:
    std::scoped_lock<std::mutex> lock_;
    Target& value_;
  };

  [[nodiscard]] Guard<Value> lock() { return {mutex_, value_}; }
  [[nodiscard]] Guard<const Value> lock() const { return {mutex_, value_}; }

  [[nodiscard]] Value get() const { return *lock(); }
  void set(Value value) { *lock() = std::move(value); }
  /// Returns the value, and leaves the default one.
  Value take() { return std::exchange(*lock(), Value{}); }

 private:
  mutable std::mutex mutex_;
  Value value_{};
};

}  // namespace stepkeep
