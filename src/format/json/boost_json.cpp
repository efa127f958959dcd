// Boost.JSON is compiled here, so that the libraries need no Boost at run time. Being an object
// file of its own, it gives way to a program's own copy.
#include <boost/json/src.hpp>
